// Activation functions. One entry here gives the portable kernel, the fused form on the CPU and
// the form on devices.

#include "ops/math/activations.h"

#include <numbers>

#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/broadcast.h"

namespace graphkiln {
namespace primitives {
namespace {

using With = const Attributes&;

// A definition is a generic function of x, or makes one of the node's attributes.
template <class Definition>
auto function_of(With attributes) {
  if constexpr (requires { &Definition::operator(); }) {
    return Definition{}(attributes);
  } else {
    return Definition{};
  }
}

template <class Definition>
Activation activation(std::string_view name, Definition, Op (*adapt)(Op) = nullptr) {
  const auto infer = [](Inference& rule) {
    function_of<Definition>(rule.attributes);
    infer_same_shape(rule);
  };
  const auto kernel = [](Call& call) {
    const auto function = function_of<Definition>(call.attributes);
    dispatch_floats(widened(call.in(0).dtype), [&]<class T>() {
      map_elements<T>(call.out(), [=](T x) -> T { return function(x); }, call.in(0));
    });
  };
  const Op op{
      .name = name, .types = Floats, .flags = KeepsLayout, .infer = infer, .kernel = kernel};
  return {adapt != nullptr ? adapt(op) : op,
          [](With a) -> Expression { return function_of<Definition>(a)(Expression::input()); }};
}

// In a form that cannot overflow.
constexpr auto softplus = [](auto x) {
  return named("Softplus", x, relu(x) + log1p(exp(-abs(x))));
};

auto elu(auto x, float alpha, float width = 1) {
  return relu(x) + alpha * expm1(negative_part(x) / width);
}

// Both forms avoid 1 + erf and 1 + tanh, which cancel for negative x.
constexpr auto gelu = [](With a) {
  const std::string_view mode = a.text("approximate", "none");
  require(mode == "none" || mode == "tanh", "approximate cannot be ", quote(mode));
  return [exact = mode == "none"]<class T>(T x) {
    using std::numbers::sqrt2;
    if (exact) return named("Gelu", x, x / 2 * erfc(x / T(-sqrt2)));
    const T slope(2 * sqrt2 * std::numbers::inv_sqrtpi);
    return named("TanhGelu", x, x * sigmoid(slope * (x + T(0.044715) * x * x * x)));
  };
};

std::vector<Activation> definitions() {
  return {
      activation("Gelu", gelu),
      activation("Softplus", softplus),
      activation("Softsign", [](auto x) { return x / (1 + abs(x)); }),
      activation("Mish", [](auto x) { return x * tanh(softplus(x)); }),
      activation("HardSwish",
                 [](auto x) { return named("HardSwish", x, x * clamp((x + 3) / 6, 0, 1)); }),
      activation("HardSigmoid",
                 [](With a) {
                   return [alpha = a.real("alpha", 0.2F), beta = a.real("beta", 0.5F)](auto x) {
                     return clamp(x * alpha + beta, 0, 1);
                   };
                 }),
      activation("LeakyRelu",
                 [](With a) {
                   return [alpha = a.real("alpha", 0.01F)](auto x) { return prelu(x, alpha); };
                 }),
      activation(
          "Elu",
          [](With a) { return [alpha = a.real("alpha", 1)](auto x) { return elu(x, alpha); }; }),
      activation("Celu",
                 [](With a) {
                   return [alpha = a.real("alpha", 1)](auto x) {
                     return elu(x, alpha, alpha != 0 ? alpha : 1);
                   };
                 }),
      activation("Selu",
                 [](With a) {
                   return [alpha = a.real("alpha", 1.6732632F), gamma = a.real("gamma", 1.050701F)](
                              auto x) { return gamma * elu(x, alpha); };
                 }),
      activation("ThresholdedRelu",
                 [](With a) {
                   return [alpha = a.real("alpha", 1)](auto x) { return where(x > alpha, x, 0); };
                 }),
      activation(
          "Shrink",
          [](With a) {
            return [bias = a.real("bias", 0), limit = a.real("lambd", 0.5F)](auto x) {
              return where(x < -limit, x + bias, where(x > limit, x - bias, 0));
            };
          },
          with_integers),
  };
}

}  // namespace
}  // namespace primitives

std::span<const Activation> activations() {
  // Never destroyed: other threads may still be running at exit.
  static const auto& all = *new std::vector(primitives::definitions());
  return all;
}

Expression expression_of(std::string_view type, const Attributes& attributes) {
  const auto name = [](const Activation& activation) { return activation.op.name; };
  return std::ranges::find(activations(), type, name)->expression(attributes);
}

Op with_integers(Op op) {
  op.types = Numbers;
  op.expand = [](Builder& b) {
    const DType dtype = b.in(0)->fact.dtype;
    if (!is(dtype, Integers)) return;
    b.replace(b.cast(b.op(b.node.type, {b.cast(b.in(0), DType::Float64)}, b.attributes), dtype));
  };
  // Without a shape, integer constants are not folded by the kernel ahead of the expansion.
  op.infer = [](Inference& rule) {
    if (!is(rule.dtype(0), Integers)) infer_same_shape(rule);
  };
  return op;
}

namespace {

[[maybe_unused]] const bool registered = [] {
  for (const Activation& activation : activations()) const Operators added{activation.op};
  return true;
}();

}  // namespace
}  // namespace graphkiln
