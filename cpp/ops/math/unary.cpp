// Functions of one element: elementary functions, rounding and tests. Activations that can be
// written in terms of these are in activations.cpp.

#include <bit>
#include <numbers>

#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/math/activations.h"
#include "ops/support/map_blocks.h"
#include "ops/support/scalar_math.h"

namespace graphkiln {
namespace {

template <int Accepted = Floats>
void apply(Call& call, const auto& function) {
  const auto body = [&]<class T>() { map_blocks<T>(call.out(), function, call.in(0)); };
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
  apply(call, [=](auto x) {
    using T = decltype(x);
    return static_cast<bool>((negative & (x == kLowest<T>)) | (positive & (x == kHighest<T>)));
  });
}

// Chooses without a branch, which would keep a loop from being vectorized.
[[gnu::always_inline]] inline float blend(bool first, float a, float b) {
  const uint32_t mask = -static_cast<uint32_t>(first);
  return std::bit_cast<float>((std::bit_cast<uint32_t>(a) & mask) |
                              (std::bit_cast<uint32_t>(b) & ~mask));
}

// `std::atan2` to three units in the last place, unless both sides are zero or both infinite.
[[gnu::always_inline]] inline float angle(float y, float x) {
  // A least-squares fit of (atan(t) - t) / t^3 in t^2, on [0, 1].
  constexpr std::array kTerms{-0.00177755882F, 0.0108415438F,  -0.0310391579F,
                              0.0578153618F,   -0.0839493126F, 0.109491825F,
                              -0.142636463F,   0.199984893F,   -0.333332956F};
  constexpr float kPi = std::numbers::pi_v<float>;
  const float rise = std::abs(y);
  const float run = std::abs(x);
  const bool steep = rise > run;
  const float t = blend(steep, run, rise) / blend(steep, rise, run);
  // Squares of tiny numbers would be subnormal, and slow.
  const float large = blend(t > 0x1p-20F, t, 0);
  const float square = large * large;
  float sum = 0;
#pragma GCC unroll 9
  for (const float term : kTerms) sum = sum * square + term;
  const float least = t + t * square * sum;
  const float acute = blend(steep, kPi / 2 - least, least);
  return std::copysign(blend(x < 0, kPi - acute, acute), y);
}

// Asin and Acos, as angles of a right triangle whose hypotenuse is one and of which x is a leg.
template <bool Opposite>
void arc(Call& call) {
  const Tensor& x = call.in(0);
  if (x.dtype == DType::Float64) {
    return map_elements<double>(
        call.out(), [](double leg) { return Opposite ? std::asin(leg) : std::acos(leg); }, x);
  }
  // The roots get a loop of their own, since setting errno keeps it from being vectorized.
  const Tensor others = Tensor::empty(DType::Float32, x.shape);
  map_elements<float>(others, [](float leg) { return std::sqrt((1 - leg) * (1 + leg)); }, x);
  const auto between = [](float leg, float other) {
    return Opposite ? angle(leg, other) : angle(other, leg);
  };
  map_blocks<float, float>(call.out(), between, x, others);
}

constexpr auto arctangent = []<class T>(T x) {
  if constexpr (std::is_same_v<T, float>) {
    return angle(x, 1);
  } else {
    return std::atan(x);
  }
};

// As `magnitude`, but SSE2 cannot compare 64-bit lanes.
constexpr auto absolute = []<class T>(T x) {
  if constexpr (std::is_same_v<T, int64_t>) {
    return minus(x ^ x >> 63, x >> 63);
  } else {
    return magnitude(x);
  }
};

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
    unary<absolute, Numbers>("Abs"),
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
    unary("Asin", arc<true>),
    unary("Acos", arc<false>),
    unary<arctangent>("Atan"),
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
