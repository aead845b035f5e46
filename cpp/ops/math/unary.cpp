// Functions of one element: elementary functions, rounding and tests. Activations that can be
// written in terms of these are in activations.cpp.

#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/math/activations.h"
#include "ops/support/broadcast.h"
#include "ops/support/scalar_math.h"

namespace graphkiln {
namespace {

template <int Accepted = Floats>
void apply(Call& call, const auto& function) {
  const auto body = [&]<class T>() { map_elements<T>(call.out(), function, call.in(0)); };
  if constexpr (Accepted == Floats) {
    dispatch_floats(widened(call.in(0).dtype), body);
  } else {
    dispatch_numbers(widened(call.in(0).dtype), body);
  }
}

Op unary(std::string_view name, void (*kernel)(Call&), int types = Floats,
         void (*infer)(Inference&) = infer_same_shape) {
  return {.name = name, .types = types, .flags = KeepsLayout, .infer = infer, .kernel = kernel};
}

// The function is made anew: Clang 19 confuses different files' lambdas if they are referred to as
// template arguments, and then fails to link.
template <auto Function, int Accepted = Floats>
Op unary(std::string_view name, void (*infer)(Inference&) = infer_same_shape) {
  return unary(
      name, [](Call& call) { apply<Accepted>(call, decltype(Function){}); }, Accepted, infer);
}

void infer_test(Inference& rule) {
  rule.set_type(0, DType::Bool);
  infer_same_shape(rule);
}

void infer_neg(Inference& rule) {
  infer_same_shape(rule);
  if (rule.in(0).constant || !rule.in(0).elements) return;
  rule.out().elements = rule.in(0).elements;
  for (Dim& dim : *rule.out().elements) dim = dim.is_constant() ? negated(dim.value()) : dim * -1;
}

void is_inf(Call& call) {
  const bool negative = call.attributes.flag("detect_negative", true);
  const bool positive = call.attributes.flag("detect_positive", true);
  apply(call, [=](auto x) { return std::isinf(x) && (x < 0 ? negative : positive); });
}

constexpr auto sign = []<class T>(T x) { return x == 0 || is_nan(x) ? x : T(x > 0 ? 1 : -1); };
constexpr auto relu = []<class T>(T x) { return larger(x, T{0}); };

void expand_swish(Builder& b) {
  Value* x = b.in(0);
  const float alpha = b.attributes.real("alpha", 1);
  Value* scaled = alpha == 1 ? x : b.op("Mul", {x, b.scalar(alpha, x)});
  b.replace(b.op("Mul", {x, b.op("Sigmoid", {scaled})}));
}

void infer_gated(Inference& rule) {
  rule.expect_same_types(0, 1);
  Dims shape = rule.shape(0);
  const Dims& values = rule.shape(1, shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis)
    shape[axis] = unify(shape[axis], values[axis], "the sizes of gate and value");
  rule.set_shape(std::move(shape));
}

void expand_gated(Builder& b) {
  const DType dtype = b.in(0)->fact.dtype;
  const char* activation = b.node.type == "GeGLU" ? "Gelu" : "Swish";
  Value* gate = b.op(activation, {b.cast(b.in(0), widened(dtype))}, b.attributes);
  b.replace(b.cast(b.op("Mul", {gate, b.cast(b.in(1), widened(dtype))}), dtype));
}

const Operators registered{
    unary<magnitude, Numbers>("Abs"),
    unary<negated, Numbers>("Neg", infer_neg),
    unary<sign, Numbers>("Sign"),
    unary<[](auto x) { return std::ceil(x); }>("Ceil"),
    unary<[](auto x) { return std::floor(x); }>("Floor"),
    unary<[](auto x) { return std::nearbyint(x); }>("Round"),
    unary<[](auto x) { return 1 / x; }>("Reciprocal"),
    unary<[](auto x) { return std::sqrt(x); }>("Sqrt"),
    unary<[](auto x) { return std::exp(x); }>("Exp"),
    unary<[](auto x) { return std::expm1(x); }>("Expm1"),
    unary<[](auto x) { return std::log(x); }>("Log"),
    unary<[](auto x) { return std::log1p(x); }>("Log1p"),
    unary<[](auto x) { return std::sin(x); }>("Sin"),
    unary<[](auto x) { return std::cos(x); }>("Cos"),
    unary<[](auto x) { return std::tan(x); }>("Tan"),
    unary<[](auto x) { return std::asin(x); }>("Asin"),
    unary<[](auto x) { return std::acos(x); }>("Acos"),
    unary<[](auto x) { return std::atan(x); }>("Atan"),
    unary<[](auto x) { return std::sinh(x); }>("Sinh"),
    unary<[](auto x) { return std::cosh(x); }>("Cosh"),
    unary<[](auto x) { return std::tanh(x); }>("Tanh"),
    unary<[](auto x) { return std::asinh(x); }>("Asinh"),
    unary<[](auto x) { return std::acosh(x); }>("Acosh"),
    unary<[](auto x) { return std::atanh(x); }>("Atanh"),
    with_integers(unary<[](auto x) { return std::erf(x); }>("Erf")),
    unary<[](auto x) { return std::isnan(x); }>("IsNaN", infer_test),
    unary("IsInf", is_inf, Floats, infer_test),

    unary<relu, Numbers>("Relu"),
    unary<[](auto x) { return primitives::sigmoid(x); }>("Sigmoid"),
    {.name = "Swish", .types = Floats, .expand = expand_swish},
    {.name = "SwiGLU",
     .inputs = {2},
     .types = Floats,
     .infer = infer_gated,
     .expand = expand_gated},
    {.name = "GeGLU", .inputs = {2}, .types = Floats, .infer = infer_gated, .expand = expand_gated},
};

}  // namespace
}  // namespace graphkiln
