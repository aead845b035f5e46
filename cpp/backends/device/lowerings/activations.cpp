// Activation functions.

#include <numbers>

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

Array exp_minus_one(const Array& x) {
  return x.emitter->either({[&] { return map("Expm1", {x}); }, [&] { return exp(x) + -1.0; }});
}

// In a form that cannot overflow.
Array softplus(const Array& x) {
  const Array small = exp(-abs(x));
  return relu(x) +
         x.emitter->either({[&] { return map("Log1p", {small}); }, [&] { return log(small + 1); }});
}

Array clamped_to_unit(const Array& x) { return map("Minimum", {relu(x), like(x, 1)}); }

Array elu(const Array& x, double alpha, double inner_scale = 1) {
  return relu(x) + exp_minus_one(negative_part(x) * inner_scale) * alpha;
}

Array gelu(const Array& x, const Attributes& attributes) {
  using std::numbers::sqrt2;
  const bool approximates = attributes.text("approximate", "none") == "tanh";
  const auto spelt_out = [&] {
    if (!approximates) return x * 0.5 * (map("Erf", {x * (1 / sqrt2)}) + 1);
    return x * sigmoid((x + x * x * x * 0.044715) * (2 * sqrt2 * std::numbers::inv_sqrtpi));
  };
  const auto whole = [&] { return map("Gelu", {x}, {approximates ? "tanh" : "none"}); };
  if (approximates) return x.emitter->either({whole, spelt_out});
  // The other two ways add one to erf, which cancels for negative x.
  if (x.emitter->can("Erfc", x.dtype) && x.emitter->can("Mul", x.dtype)) {
    return x * 0.5 * map("Erfc", {x * (-1 / sqrt2)});
  }
  return x.emitter->either({whole, spelt_out});
}

Array shrink(const Array& input, const Attributes& attributes) {
  const Array x = cast(input, is(input.dtype, Floats) ? input.dtype : DType::Float64);
  const double bias = attributes.real("bias", 0);
  const double limit = attributes.real("lambd", 0.5F);
  const Array above = where(less(like(x, limit), x), x + -bias, like(x, 0));
  return where(less(x, like(x, -limit)), x + bias, above);
}

template <Array (*Function)(const Array&, const Attributes&)>
void apply(Emitter& e) {
  e.give(Function(e.in(0), e.attributes));
}

template <auto Function>
Lowering activation(std::string_view name) {
  return {name, apply<+Function>, true};
}

using X = const Array&;
using With = const Attributes&;

const Lowerings registered{
    {"Relu", [](Emitter& e) { e.give(relu(e.in(0))); }},
    {"Sigmoid", [](Emitter& e) { e.give(sigmoid(e.in(0))); }},
    {"PRelu", [](Emitter& e) { e.give(relu(e.in(0)) + negative_part(e.in(0)) * e.in(1)); }},
    {"Gelu", apply<gelu>, true},
    {"Shrink", apply<shrink>, true},
    activation<[](X x, With) { return softplus(x); }>("Softplus"),
    activation<[](X x, With) { return x / (abs(x) + 1); }>("Softsign"),
    activation<[](X x, With) { return x * map("Tanh", {softplus(x)}); }>("Mish"),
    activation<[](X x, With) { return x * clamped_to_unit(x * (1.0 / 6) + 0.5); }>("HardSwish"),
    activation<[](X x, With a) {
      return clamped_to_unit(x * a.real("alpha", 0.2F) + a.real("beta", 0.5F));
    }>("HardSigmoid"),
    activation<[](X x, With a) { return relu(x) + negative_part(x) * a.real("alpha", 0.01F); }>(
        "LeakyRelu"),
    activation<[](X x, With a) { return elu(x, a.real("alpha", 1)); }>("Elu"),
    activation<[](X x, With a) { return elu(x, a.real("alpha", 1), 1.0 / a.real("alpha", 1)); }>(
        "Celu"),
    activation<[](X x, With a) {
      return elu(x, a.real("alpha", 1.6732632F)) * a.real("gamma", 1.050701F);
    }>("Selu"),
    activation<[](X x, With a) {
      return where(less(like(x, a.real("alpha", 1)), x), x, like(x, 0));
    }>("ThresholdedRelu"),
};

}  // namespace
}  // namespace graphkiln::device
