#pragma once

// The 16-bit floats, which are stored narrow and computed with as float32. Stores round to even.

#include "backends/cpu/microkernels/vec.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace graphkiln::cpu::GRAPHKILN_ISA {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

GRAPHKILN_INLINE IntVec load_shorts(const void* from) {
#if defined(__AVX512F__)
  return IntVec(_mm512_maskz_cvtepu16_epi32(0xffff, load_as<__m256i>(from)));
#elif defined(__AVX2__)
  return IntVec(_mm256_cvtepu16_epi32(load_as<__m128i>(from)));
#else
  return __builtin_convertvector(load_as<Bits16Vec>(from), IntVec);
#endif
}

// bfloat16 is the upper half of a float.
GRAPHKILN_INLINE Vec round_to_bfloat16(Vec x) {
  const auto whole = WordVec(x);
  return Vec((x != x ? whole | 0x400000 : whole + 0x7fff + (whole >> 16 & 1)) & 0xffff0000);
}
GRAPHKILN_INLINE Vec load(const BFloat16* from) { return Vec(WordVec(load_shorts(from)) << 16); }
GRAPHKILN_INLINE void store(BFloat16* to, Vec v) {
  store_as(to, __builtin_convertvector(bits(round_to_bfloat16(v)) >> 16, Bits16Vec));
}

// Adding a large enough power of two rounds at the right place.
GRAPHKILN_INLINE Vec round_to_float16(Vec x) {
  const Vec size = at_most(abs(x), splat(65536));
  const Vec power = at_least(from_bits(bits(size) & 0x7f800000), splat(0x1p-14F)) * 0x1p13F;
  const Vec nearest = (size + power) - power;
  return with_sign_of(nearest > 65504 ? splat(INFINITY) : nearest, x);
}

GRAPHKILN_INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_as<float16x4_t>(from));
#else
  const IntVec given = load_shorts(from);
  const IntVec size = (given & 0x7fff) << 13;
  return with_sign_of(
      size >= 0x0f800000 ? from_bits(size | 0x7f800000) : from_bits(size) * 0x1p112F,
      Vec(WordVec(given) << 16));
#endif
}

GRAPHKILN_INLINE void store(Float16* to, Vec v) {
#if defined(__AVX512F__)
  store_as(to, _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store_as(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  store_as(to, vcvt_f16_f32(v));
#else
  const IntVec size = bits(round_to_float16(v) * 0x1p-112F) >> 13 & 0x7fff;
  store_as(to, __builtin_convertvector(size | (bits(v) >> 16 & 0x8000), Bits16Vec));
#endif
}

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
