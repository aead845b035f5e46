// Activation functions, from their definitions.

#include "ops/math/activations.h"

#include "backends/device/lowering.h"

namespace graphkiln::device {
namespace {

Array relu(const Array& x) {
  return x.emitter->either(
      {[&] { return map("Relu", {x}); }, [&] { return map("Maximum", {x, like(x, 0)}); }});
}

// Negating would wrap an unsigned or least integer, and subtracting would make NaN of infinity.
Array negative_part(const Array& x) { return is(x.dtype, Floats) ? -relu(-x) : x - relu(x); }

Array sigmoid(const Array& x) {
  return x.emitter->either(
      {[&] { return map("Sigmoid", {x}); }, [&] { return reciprocal(exp(-x) + 1); }});
}

Array prelu(const Array& x, const Array& slope) { return relu(x) + negative_part(x) * slope; }

Array clamp(Array x, double low, double high) {
  if (low == -INFINITY && high == 0) return negative_part(x);
  if (low > -INFINITY) x = low == 0 ? relu(x) : map("Maximum", {x, like(x, low)});
  return high < INFINITY ? map("Minimum", {x, like(x, high)}) : x;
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
  if (op == "PRelu") return prelu(x, y);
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
  // The device's own adds one to erf, which cancels for negative x.
  if (exact && e.can("Erfc", x.dtype) && e.can("Mul", x.dtype)) return e.give(spelt_out(x));
  e.give(e.either(
      {[&] { return map("Gelu", {x}, {exact ? "none" : "tanh"}); }, [&] { return spelt_out(x); }}));
}

const Lowerings registered{
    {"Relu", [](Emitter& e) { e.give(relu(e.in(0))); }},
    {"Sigmoid", [](Emitter& e) { e.give(sigmoid(e.in(0))); }},
    {"PRelu", [](Emitter& e) { e.give(prelu(e.in(0), e.in(1))); }},
    {"Gelu", gelu, true},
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
