// Arithmetic, comparisons, logic and casts.

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backends/device/lowering.h"

namespace graphkiln::device {
namespace {

// For operators that InfiniOps knows by the same name.
void unary(Emitter& e) { e.give(map(find_lowering(e.node.type)->name.data(), {e.in(0)})); }
void binary(Emitter& e) {
  e.give(map(find_lowering(e.node.type)->name.data(), {e.in(0), e.in(1)}));
}

// An integer divisor is checked on the host, since a device may trap on zero, and on -1 beside the
// least integer. `adjust` says what to pass for each of its elements.
Array checked_divisor(Emitter& e, DType dtype, int64_t (*adjust)(int64_t)) {
  const Shape shape = e.shape(1);
  const Array numbers = e.checked_indices(1, count_of(shape), [adjust](const Tensor& divisor) {
    Ints values = divisor.to_ints();
    for (int64_t& value : values) {
      require(value != 0, "an integer is divided by zero");
      if (is(divisor.dtype, Signed)) value = adjust(value);
    }
    return values;
  });
  return reshaped(cast(numbers, dtype), shape);
}

int64_t without_minus_one(int64_t divisor) { return divisor == -1 ? 1 : divisor; }

void divide(Emitter& e) {
  const Array a = e.in(0);
  if (is(a.dtype, Floats)) return e.give(a / e.in(1));
  const Array quotient = map("Div", {a, checked_divisor(e, a.dtype, without_minus_one)}, {"trunc"});
  if (is(e.fact(0).dtype, Unsigned)) return e.give(quotient);
  e.give(quotient *
         checked_divisor(e, a.dtype, [](int64_t b) -> int64_t { return b == -1 ? -1 : 1; }));
}

void modulo(Emitter& e) {
  const Array a = e.in(0);
  const Array b = is(a.dtype, Floats) ? e.in(1) : checked_divisor(e, a.dtype, without_minus_one);
  e.give(map(e.attributes.flag("fmod") ? "Fmod" : "Remainder", {a, b}));
}

// A float as the int64 that `cpu` makes of it on the way to any integer type. What a device makes
// of NaN, or of a number out of range, is its own affair.
Array truncated(const Array& given) {
  if (!is(given.dtype, Floats)) return given;
  const Array x = cast(given, widened(given.dtype));
  const Array least = like(x, -0x1p63);
  const Array wrapped = where(less(x, like(x, 0x1p63)), x, x + -0x1p64);
  return cast(where(less(least, x) * less(x, like(x, 0x1p64)), wrapped, least), DType::Int64);
}

void power(Emitter& e) {
  const Array base = e.in(0);
  const Tensor& known = e.fact(1).constant;
  if (known && known.count() == 1 && known.to_double() == 2) return e.give(base * base);
  const Array exponent = e.in(1);
  const bool whole = is(base.dtype, Integers) && is(exponent.dtype, Integers);
  const DType dtype = base.dtype == exponent.dtype ? base.dtype
                      : whole                      ? DType::Int64
                                                   : DType::Float64;
  const auto is_negative = [](int64_t n) { return n < 0; };
  if (whole && is(e.fact(1).dtype, Signed) &&
      (!known || std::ranges::any_of(known.to_ints(), is_negative))) {
    const Array divides = equal(base, like(base, 0)) * less(exponent, like(exponent, 0));
    e.forbid(reduce("Amax", reshaped(divides, {divides.count()}), {0}),
             "an integer is divided by zero");
  }
  const Array y = map("Pow", {cast(base, dtype), cast(exponent, dtype)});
  e.give(is(e.output_type(), Integers) ? truncated(y) : y);
}

// An absent bound is the last finite number. Shorter floats round float32's to infinity.
double last_number(DType dtype) {
  return dtype == DType::Float32 ? FLT_MAX : dtype == DType::Float64 ? DBL_MAX : INFINITY;
}

void clip(Emitter& e) {
  Array x = e.in(0);
  const auto known = [&](size_t input, double sign) -> double {
    if (!e.has(input)) return sign * last_number(x.dtype);
    return e.fact(input).constant ? e.fact(input).constant.to_double() : NAN;
  };
  if (e.can("Clamp", x.dtype) && known(1, -1) <= known(2, 1))
    return e.give(clamp(x, known(1, -1), known(2, 1)));
  const auto bound = [&](const char* name, size_t input, double sign) {
    if (e.has(input)) {
      x = map(name, {x, reshaped(e.in(input), {})});
    } else if (std::isfinite(last_number(x.dtype))) {
      x = map(name, {x, like(x, known(input, sign))});
    }
  };
  bound("Maximum", 1, -1);
  bound("Minimum", 2, 1);
  e.give(x);
}

// ATen's sign of NaN is zero.
void sign(Emitter& e) {
  const Array x = e.in(0);
  e.give(is(x.dtype, Floats) ? where(equal(x, x), map("Sign", {x}), x) : map("Sign", {x}));
}

void at_most(Emitter& e, const Array& a, const Array& b) {
  e.give(e.either({[&] { return map("Le", {a, b}, {}, DType::UInt8); },
                   [&] { return less(a, b) + equal(a, b); }}));
}

void is_infinite(Emitter& e) {
  const Array x = e.in(0);
  Array found = broadcast(e.scalar(0, DType::UInt8), x.shape);
  if (e.attributes.flag("detect_positive", true)) found = equal(x, like(x, INFINITY));
  if (e.attributes.flag("detect_negative", true)) found = found + equal(x, like(x, -INFINITY));
  e.give(found);
}

void exclusive_or(Emitter& e) {
  const Array difference = e.in(0) - e.in(1);
  e.give(difference * difference);
}

void convert(Emitter& e) {
  const Array x = e.in(0);
  const bool tests = e.output_type() == DType::Bool && e.fact(0).dtype != DType::Bool;
  if (tests) return e.give(negation(equal(x, like(x, 0))));
  e.give(is(e.output_type(), Integers) ? truncated(x) : x);
}

const Lowerings registered{
    {"Add", binary},
    {"Mul", binary},
    {"BitwiseAnd", binary},
    {"BitwiseOr", binary},
    {"BitwiseXor", binary},
    {"Acos", unary},
    {"Acosh", unary},
    {"Asin", unary},
    {"Asinh", unary},
    {"Atan", unary},
    {"Atanh", unary},
    {"Ceil", unary},
    {"Cos", unary},
    {"Cosh", unary},
    {"Erf", unary},
    {"Exp", unary},
    {"Expm1", unary},
    {"Floor", unary},
    {"Log", unary},
    {"Log1p", unary},
    {"Round", unary},
    {"Sin", unary},
    {"Sinh", unary},
    {"Tan", unary},
    {"Tanh", unary},
    {"Sub", [](Emitter& e) { e.give(e.in(0) - e.in(1)); }},
    {"Div", divide},
    {"Mod", modulo},
    {"Pow", power},
    {"Neg", [](Emitter& e) { e.give(-e.in(0)); }},
    {"Abs", [](Emitter& e) { e.give(abs(e.in(0))); }},
    {"Sqrt", [](Emitter& e) { e.give(sqrt(e.in(0))); }},
    {"Reciprocal", [](Emitter& e) { e.give(reciprocal(e.in(0))); }},
    {"Sign", sign},
    {"Max", [](Emitter& e) { e.give(map("Maximum", {e.in(0), e.in(1)})); }},
    {"Min", [](Emitter& e) { e.give(map("Minimum", {e.in(0), e.in(1)})); }},
    {"Clip", clip},
    {"Equal", [](Emitter& e) { e.give(equal(e.in(0), e.in(1))); }},
    {"Less", [](Emitter& e) { e.give(less(e.in(0), e.in(1))); }},
    {"Greater", [](Emitter& e) { e.give(less(e.in(1), e.in(0))); }},
    {"LessOrEqual", [](Emitter& e) { at_most(e, e.in(0), e.in(1)); }},
    {"GreaterOrEqual", [](Emitter& e) { at_most(e, e.in(1), e.in(0)); }},
    {"IsNaN", [](Emitter& e) { e.give(negation(equal(e.in(0), e.in(0)))); }},
    {"IsInf", is_infinite},
    {"Not", [](Emitter& e) { e.give(negation(e.in(0))); }},
    {"And", [](Emitter& e) { e.give(e.in(0) * e.in(1)); }},
    {"Or", [](Emitter& e) { e.give(negation(negation(e.in(0)) * negation(e.in(1)))); }},
    {"Xor", exclusive_or},
    {"BitwiseNot", [](Emitter& e) { e.give(-e.in(0) + -1.0); }},
    {"Where", [](Emitter& e) { e.give(where(e.in(0), e.in(1), e.in(2))); }},
    {"Cast", convert},
    {"CastLike", convert},
};

}  // namespace
}  // namespace graphkiln::device
