#pragma once

// Transcendental functions on vectors. The polynomials are minimax fits, good to about 2e-7.

#include "backends/cpu/simd/vec.h"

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
  using Unsigned [[gnu::vector_size(sizeof(Vec))]] = uint32_t;
  return x * from_bits(IntVec((Unsigned(rounded) + 127) << 23));
#endif
}

// 2^x for x from -126 to 127.
GRAPHKILN_INLINE Vec exp2_in_range(Vec x) {
  const Vec rounded = x + kRounder;
  const Vec rest = x - (rounded - kRounder);
  return scaled(polynomial(rest, 1.0F, 0.693147004F, 0.240222424F, 0.0555073358F, 0.00967151299F,
                           0.00132647273F),
                rounded);
}

// e^x for x <= 0. What would be subnormal is zero, which keeps later products fast.
GRAPHKILN_INLINE Vec decay(Vec x) {
  const Vec power = x * kLog2E;
  return power < -125 ? Vec{} : exp2_in_range(power);
}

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

GRAPHKILN_INLINE Vec with_sign_of(Vec size, Vec x) {
  return from_bits(bits(size) | (bits(x) & INT32_MIN));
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

// The chance that a standard normal variable exceeds x >= 0.
GRAPHKILN_INLINE Vec normal_tail(Vec x) {
  const Vec power = polynomial(x, -1.0F, -1.15111554F, -0.459099263F, -0.0528632812F,
                               0.00762047339F, -0.00056863646F, -9.94952916e-06F, 3.56160081e-06F);
  return x > 8 ? Vec{} : exp2_in_range(power);
}

GRAPHKILN_INLINE Vec erf(Vec x) {
  const Vec near_zero =
      x * polynomial(x * x, 1.12837899F, -0.376107752F, 0.112460762F, -0.0244011972F);
  return abs(x) < 0.5F ? near_zero : with_sign_of(1 - 2 * normal_tail(abs(x) * 1.41421356F), x);
}

GRAPHKILN_INLINE Vec gelu(Vec x) {
  const Vec tail = normal_tail(abs(x));
  return x * (x > 0 ? 1 - tail : tail);
}

GRAPHKILN_INLINE Vec tanh_gelu(Vec x) {
  return x * sigmoid(x * (1.59576912F + 0.0713548163F * (x * x)));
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

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
