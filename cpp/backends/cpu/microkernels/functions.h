#pragma once

// Transcendental functions on vectors. The polynomials are minimax fits, good to about 2e-7.

#include "backends/cpu/microkernels/vec.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {

// Coefficients go from the constant term upwards.
template <class... Higher>
GRAPHKILN_INLINE Vec polynomial(Vec x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(lowest);
  } else {
    return polynomial(x, higher...) * x + lowest;
  }
}

// Adding this leaves a small float's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23F;
constexpr float kLog2E = 1.44269504F;

// x * 2^n, where `rounded` is n + kRounder and 2^n is a normal float.
GRAPHKILN_INLINE Vec scaled(Vec x, Vec rounded) {
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(0xffff, x, rounded - kRounder);
#else
  return x * from_bits(IntVec((WordVec(rounded) + 127) << 23));
#endif
}

// 2^x for x <= 0. What would be subnormal is so, or else is zero, which keeps later products fast.
template <bool subnormal = true>
GRAPHKILN_INLINE Vec exp2_of_negative(Vec x) {
  // The polynomial takes over part of the exponent. What is left is zero at the lowest x.
  constexpr int shift = subnormal ? 32 : 0;
  constexpr float unit = subnormal ? 0x1p-32F : 1;
  constexpr float rounder = kRounder + 127 + shift;
  x = at_least(x, splat(-127 - shift));
  const Vec rounded = x + rounder;
  return from_bits(IntVec(WordVec(rounded) << 23)) *
         polynomial(x - (rounded - rounder), unit, 0.693147004F * unit, 0.240222424F * unit,
                    0.0555073358F * unit, 0.00967151299F * unit, 0.00132647273F * unit);
}

// e^x for x <= 0.
GRAPHKILN_INLINE Vec decay(Vec x) { return exp2_of_negative(x * kLog2E); }

GRAPHKILN_INLINE Vec exp(Vec x) {
  x = clamp(x, -104.0F, 89.0F);
  const Vec whole = (x * kLog2E + kRounder) - kRounder;
  // ln 2 in two parts keeps the remainder exact, and scaling in two halves reaches the subnormals.
  const Vec rest = x - whole * 0.693359375F + whole * 2.12194440e-4F;
  const Vec half = whole * 0.5F + kRounder;
  const Vec near = polynomial(rest, 1.0F, 0.999999702F, 0.499991506F, 0.166676372F, 0.0418979637F,
                              0.00829030853F);
  return scaled(scaled(near, half), whole - (half - kRounder) + kRounder);
}

GRAPHKILN_INLINE Vec expm1(Vec x) {
  const Vec near_zero = x * polynomial(x, 1.0F, 1 / 2.0F, 1 / 6.0F, 1 / 24.0F, 1 / 120.0F,
                                       1 / 720.0F, 1 / 5040.0F, 1 / 40320.0F);
  return abs(x) < 0.5F ? near_zero : exp(x) - 1;
}

GRAPHKILN_INLINE Vec sigmoid(Vec x) {
  const Vec small = decay(-abs(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

GRAPHKILN_INLINE Vec tanh(Vec x) {
  const Vec small = decay(-2 * abs(x));
  const Vec near_zero =
      x * polynomial(x * x, 1.0F, -0.333331496F, 0.133259878F, -0.0530529507F, 0.0172569882F);
  return abs(x) < 0.5F ? near_zero : with_sign_of((1 - small) / (1 + small), x);
}

// The chance that a standard normal variable exceeds x >= 0. However small, it is good to 1e-4.
GRAPHKILN_INLINE Vec normal_tail(Vec x) {
  const Vec t = 1 / (1 + 0.29F * x);
  return t * exp2_of_negative(x * x * (-0.5F * kLog2E)) *
         polynomial(t, 0.116832666F, 0.101057872F, 0.178385079F, -0.0913106203F, 0.283406317F,
                    -0.0883711874F);
}

GRAPHKILN_INLINE Vec erf(Vec x) {
  const Vec near_zero =
      x * polynomial(x * x, 1.12837899F, -0.376107752F, 0.112460762F, -0.0244011972F);
  return abs(x) < 0.5F ? near_zero : with_sign_of(1 - 2 * normal_tail(abs(x) * 1.41421356F), x);
}

GRAPHKILN_INLINE Vec erfc(Vec x) { return x > 0 ? 2 * normal_tail(x * 1.41421356F) : 1 - erf(x); }

GRAPHKILN_INLINE Vec gelu(Vec x) {
  const Vec tail = normal_tail(abs(x));
  return x * (x > 0 ? 1 - tail : tail);
}

// Good to 1.1e-4, for results of products that are no better.
GRAPHKILN_INLINE Vec rough_gelu(Vec x) {
  const Vec near = clamp(x, -4.25F, 4.25F);
  const Vec slope =
      polynomial(near * near, 0.398580074F, -0.0656273961F, 0.0093271099F, -0.000954116811F,
                 6.70076624e-05F, -3.02845092e-06F, 7.85546845e-08F, -8.82951157e-10F);
  return x * clamp(near * slope + 0.5F, 0, 1);
}

GRAPHKILN_INLINE Vec tanh_gelu(Vec x) {
  return x * sigmoid(x * (1.59576912F + 0.0713548163F * (x * x)));
}

GRAPHKILN_INLINE bool any(IntVec lanes) { return sum_lanes(lanes ? splat(1) : Vec{}) != 0; }

// For the rare arguments that a vector routine does not cover.
template <class Function>
GRAPHKILN_INLINE Vec lane_by_lane(Vec x, IntVec chosen, Vec others, Function function) {
  if (!any(chosen)) return others;
  for (int i = 0; i < kLanes; ++i) others[i] = chosen[i] != 0 ? function(x[i]) : others[i];
  return others;
}

GRAPHKILN_INLINE Vec log(Vec x) {
  // x is 2^exponent times a number within a factor of the root of two from 1.
  const IntVec exponent = ((bits(x) & INT32_MAX) - 0x3f3504f3) >> 23;
  const Vec rest = from_bits((bits(x) & INT32_MAX) - exponent * (1 << 23));
  const Vec ratio = (rest - 1) / (rest + 1);
  const Vec result =
      ratio * polynomial(ratio * ratio, 2.0F, 0.666667759F, 0.399774432F, 0.29874599F) +
      __builtin_convertvector(exponent, Vec) * 0.693147181F;
  const IntVec usual = (x >= 0x1p-126F) & (x < INFINITY);
  return lane_by_lane(x, ~usual & (x != 0), x == 0 ? splat(-INFINITY) : result,
                      [](float v) { return __builtin_logf(v); });
}

// sin(x + quarters * pi / 2), for `quarters` of 0 or 1.
template <int quarters>
GRAPHKILN_INLINE Vec wave(Vec x) {
  const Vec rounded = (x * 0.318309886F + 0.5F * quarters) + kRounder;
  const Vec turns = (rounded - kRounder) - 0.5F * quarters;
  // Pi in three parts, the first two so short that their products are exact.
  const Vec rest = x - turns * 3.140625F - turns * 9.67502594e-4F - turns * 1.50995799e-7F;
  const Vec sine = rest * polynomial(rest * rest, 1.0F, -0.166666597F, 0.008333073F,
                                     -0.000198099166F, 2.60607385e-06F);
  return lane_by_lane(x, abs(x) > 8192, (bits(rounded) & 1) != 0 ? -sine : sine, [](float v) {
    return quarters == 0 ? __builtin_sinf(v) : __builtin_cosf(v);
  });
}

GRAPHKILN_INLINE Vec log1p(Vec x) {
  const Vec sum = 1 + x;
  const Vec lost = (x - (sum - 1)) / sum;  // by rounding the sum
  return log(sum) + (lost == lost ? lost : Vec{});
}

GRAPHKILN_INLINE Vec softplus(Vec x) { return at_least(x, Vec{}) + log1p(decay(-abs(x))); }

GRAPHKILN_INLINE Vec round(Vec x) {
  return abs(x) < 0x1p23F ? with_sign_of((abs(x) + 0x1p23F) - 0x1p23F, x) : x;
}
GRAPHKILN_INLINE Vec floor(Vec x) { return round(x) > x ? round(x) - 1 : round(x); }

// exp(y * log(x)) would magnify the logarithm's error.
GRAPHKILN_INLINE Vec pow(Vec x, Vec y) {
  for (int i = 0; i < kLanes; ++i) x[i] = y[i] == 2 ? x[i] * x[i] : __builtin_powf(x[i], y[i]);
  return x;
}

GRAPHKILN_INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return Vec{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]),
             __builtin_sqrtf(x[3])};
#endif
}

// The arcsine of |x| up to a half. Beyond that it is half the arccosine, where the series is short.
GRAPHKILN_INLINE Vec small_arc(Vec x) {
  const IntVec steep = abs(x) > 0.5F;
  // Squares of tiny numbers would be subnormal, and slow.
  const Vec large = abs(x) > 0x1p-20F ? x : Vec{};
  const Vec square = steep ? 0.5F - 0.5F * abs(x) : large * large;
  const Vec sine = steep ? sqrt(square) : abs(x);
  return sine + sine * square *
                    polynomial(square, 0.166667536F, 0.0749529302F, 0.045469813F, 0.0241853092F,
                               0.0421534404F);
}

constexpr float kRightAngle = 1.57079633F;

GRAPHKILN_INLINE Vec asin(Vec x) {
  const Vec arc = small_arc(x);
  return with_sign_of(abs(x) > 0.5F ? kRightAngle - 2 * arc : arc, x);
}

GRAPHKILN_INLINE Vec acos(Vec x) {
  const Vec arc = with_sign_of(small_arc(x), x);
  return abs(x) > 0.5F ? (x < 0 ? 2 * kRightAngle + 2 * arc : 2 * arc) : kRightAngle - arc;
}

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
