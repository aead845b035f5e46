// Activation functions, from their definitions.

#include "ops/math/activations.h"

#include <algorithm>

#include "backends/device/fusion.h"
#include "backends/device/lowering.h"

namespace graphkiln::device {
namespace {

// Beside an infinite slope, the sum would make NaN of positive numbers.
Array prelu(const Array& x, const Array& slope, bool is_finite) {
  const auto by_choice = [&] { return where(less(x, like(x, 0)), x * slope, x); };
  const auto by_sum = [&] { return multiply_add(clamp(x, -INFINITY, 0), slope, relu(x)); };
  return is_finite ? x.emitter->either({by_sum, by_choice}) : by_choice();
}

Array leaky_relu(const Array& x, const Array& slope, const double* known) {
  const bool is_finite = known != nullptr && std::isfinite(*known);
  if (is_finite && x.emitter->can("LeakyRelu", x.dtype)) return map("LeakyRelu", {x}, {*known});
  return prelu(x, slope, is_finite);
}

// The device's own operator if it has that.
Array own_or(const char* name, const Array& x, FunctionRef<Array()> other) {
  return x.emitter->either({[&] { return map(name, {x}); }, other});
}

Array primitive(const Expression::Step& step, const std::vector<Array>& operands) {
  const std::string_view op = step.op;
  const Array& x = operands.front();
  const Array& y = operands.back();
  if (op == "Add") return x + y;
  if (op == "Sub") return x - y;
  if (op == "Mul") return x * y;
  if (op == "Div") return step.number(1) != nullptr ? x * (1 / *step.number(1)) : x / y;
  if (op == "Neg") return -x;
  if (op == "Abs") return abs(x);
  if (op == "Sqrt") return sqrt(x);
  if (op == "Less") return less(x, y);
  if (op == "Where") return where(x, operands[1], y);
  if (op == "Clip") return clamp(x, step.numbers[0], step.numbers[1]);
  if (op == "PRelu") return leaky_relu(x, y, step.number(1));
  if (op == "Sigmoid") return sigmoid(x);
  if (op == "Expm1") return own_or("Expm1", x, [&] { return exp(x) + -1.0; });
  if (op == "Log1p") return own_or("Log1p", x, [&] { return log(x + 1); });
  if (op == "Erfc") return own_or("Erfc", x, [&] { return map("Erf", {-x}) + 1; });
  return map(op.data(), operands);
}

Array spelt_out(const Array& x) {
  const Node& node = x.emitter->node;
  return expression_of(node.type, node.attributes)
      .evaluate<Array>(x, [&](const Expression::Step& step, const std::vector<Array>& operands) {
        if (step.op == "Constant") return like(x, step.numbers[0]);
        return step.fallback ? Array{} : primitive(step, operands);
      });
}

void gelu(Emitter& e) {
  const Array x = e.in(0);
  const bool exact = expression_of("Gelu", e.attributes).step().op == "Gelu";
  // The device's own adds one to erf, which cancels for negative x. Short floats hide that.
  if (exact && bits_of(x.dtype) > 16 && e.can("Erfc", x.dtype) && e.can("Mul", x.dtype))
    return e.give(spelt_out(x));
  e.give(e.either({[&] { return map("Gelu", {x}, {exact ? "none" : "tanh"}); },
                   [&] { return spelt_out(wide(x)); }}));
}

void hard_swish(Emitter& e) {
  const Array x = e.in(0);
  e.give(e.can("Hardswish", x.dtype) ? map("Hardswish", {x}) : spelt_out(wide(x)));
}

void parametric_relu(Emitter& e) {
  const Array x = e.in(0);
  const Tensor& slopes = e.fact(1).constant;
  const auto is_finite = [](double slope) { return std::isfinite(slope); };
  const bool are_finite =
      !is(x.dtype, Floats) || (slopes && std::ranges::all_of(slopes.to_doubles(), is_finite));
  e.give(prelu(x, e.in(1), are_finite));
}

Array silu(const Array& x) {
  return x.emitter->can("Silu", x.dtype) ? map("Silu", {x}) : x * sigmoid(x);
}

// Side by side in rows, as they already lie if one product made both.
Array joined_rows(const Array& left, const Array& right) {
  Layout both = left;
  const int64_t width = std::exchange(both.shape.back(), 2 * left.shape.back());
  Array whole = left.with(both);
  if (whole.is_dense() && same_elements(slice(whole, whole.rank() - 1, width, width), right))
    return whole;
  Array result = left.emitter->temporary(left.dtype, both.shape);
  copy(left, slice(result, result.rank() - 1, 0, width));
  copy(right, slice(result, result.rank() - 1, width, width));
  return result;
}

void swiglu(Emitter& e) {
  const Array gate = e.in(0);
  const Array up = e.in(1);
  const auto in_one = [&] {
    if (!e.can("SiluAndMul", up.dtype) || gate.shape != up.shape || up.rank() == 0 ||
        up.count() == 0)
      return Array{};
    const int64_t width = up.shape.back();
    Array y = e.temporary(up.dtype, {up.count() / width, width});
    e.call("SiluAndMul", {reshaped(joined_rows(gate, up), {y.shape[0], 2 * width})}, {y});
    return y;
  };
  e.give(e.fastest("swiglu", {gate, up}, {in_one, [&] { return silu(gate) * up; }}));
}

const Lowerings registered{
    {"Relu", [](Emitter& e) { e.give(relu(e.in(0))); }},
    {"Sigmoid", [](Emitter& e) { e.give(sigmoid(e.in(0))); }},
    {"PRelu", parametric_relu},
    {"LeakyRelu", [](Emitter& e) { e.give(spelt_out(e.in(0))); }},
    {"HardSwish", hard_swish},
    {"Gelu", gelu},
    {kSilu, [](Emitter& e) { e.give(silu(e.in(0))); }},
    {kSwiglu, swiglu},
};

[[maybe_unused]] const bool derived = [] {
  for (const Activation& activation : activations()) {
    if (find_lowering(activation.op.name) != nullptr) continue;
    const Lowerings added{
        {activation.op.name, [](Emitter& e) { e.give(spelt_out(e.in(0))); }, true}};
  }
  return true;
}();

}  // namespace
}  // namespace graphkiln::device
