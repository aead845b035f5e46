#pragma once

// Bytes in the lanes of vectors, for the sources in this folder.

#include "backends/cpu/microkernels/conversions.h"
#include "backends/cpu/microkernels/vec.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace graphkiln::cpu::GRAPHKILN_ISA {

using NarrowVec [[gnu::vector_size(kLanes)]] = uint8_t;

GRAPHKILN_INLINE Vec to_floats(IntVec v) { return __builtin_convertvector(v, Vec); }

// One unsigned byte into each of the first `count` lanes.
GRAPHKILN_INLINE IntVec load_bytes(const uint8_t* from, int64_t count = kLanes) {
#ifdef __AVX512F__
  return IntVec(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8((1U << count) - 1, from)));
#else
  NarrowVec bytes{};
  __builtin_memcpy(&bytes, from, count);
#if defined(__AVX2__)
  return IntVec(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(&bytes))));
#else
  return __builtin_convertvector(__builtin_convertvector(bytes, Bits16Vec), IntVec);
#endif
#endif
}

// The first `count` lanes, which hold numbers from 0 to 255.
GRAPHKILN_INLINE void store_bytes(uint8_t* to, IntVec v, int64_t count) {
#if defined(__AVX512F__)
  _mm_mask_storeu_epi8(to, (1U << count) - 1, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(v)));
#else
#if defined(__AVX2__)
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  const __m128i bytes = _mm_packus_epi16(halves, halves);
#elif defined(__SSE2__)
  const __m128i bytes = _mm_packus_epi16(_mm_packs_epi32(__m128i(v), __m128i(v)), __m128i{});
#else
  const NarrowVec bytes = __builtin_convertvector(__builtin_convertvector(v, Bits16Vec), NarrowVec);
#endif
  __builtin_memcpy(to, &bytes, count);
#endif
}

// The nearest byte, with ties to an even number of steps. A NaN gives the lowest.
GRAPHKILN_INLINE IntVec quantized(Vec steps, const Quantization& quantization) {
  const Vec shift = splat(0x1.8p23F);  // adding it leaves no room for a fraction
  const Vec bounded = at_most(at_least(splat(quantization.low), steps), splat(quantization.high));
  return bits(bounded + shift) - (bits(shift) - quantization.zero);
}

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
