#pragma once

// Ways to add up the four products of a word of unsigned bytes and a word of signed ones. Each
// takes `kParts` steps, and first takes `kShift` off every unsigned byte.

#include "backends/cpu/microkernels/bytes.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

namespace graphkiln::cpu::GRAPHKILN_ISA {

using ShortVec [[gnu::vector_size(4 * kLanes)]] = int16_t;
using UnsignedShortVec [[gnu::vector_size(4 * kLanes)]] = uint16_t;

// Adds neighbouring products of 16-bit numbers. Off x86, each product must fit 16 bits too.
GRAPHKILN_INLINE WordVec pair_sums(ShortVec a, ShortVec b) {
#if defined(__AVX512F__)
  return WordVec(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return WordVec(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return WordVec(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto products = WordVec(a * b);
  return WordVec((IntVec(products << 16) >> 16) + (IntVec(products) >> 16));
#endif
}

// The even bytes and then the odd ones, in 16 bits each.
struct Widened {
  static constexpr int kParts = 2, kShift = 0;
  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b, int part) {
    const auto left = part == 0 ? UnsignedShortVec(a) & 255 : UnsignedShortVec(a) >> 8;
    const auto right = part == 0 ? UnsignedShortVec(b) << 8 : UnsignedShortVec(b);
    sum += pair_sums(ShortVec(left), ShortVec(right) >> 8);
  }
};

#ifdef __AVX2__
// Adds neighbouring products of unsigned and signed bytes in 16 bits, and saturates.
GRAPHKILN_INLINE UnsignedShortVec byte_pair_sums(WordVec a, WordVec b) {
#ifdef __AVX512F__
  return UnsignedShortVec(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#else
  return UnsignedShortVec(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#endif
}
#endif

// One instruction that only some processors have. It is in assembly so that the compiler, which is
// not told of the extension, cannot use it elsewhere.
#if defined(__AVX2__) || defined(__aarch64__)
struct Fused {
  static constexpr int kParts = 1, kShift = kIsa == Isa::Baseline ? kSignBit : 0;
  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b, int) {
    WordVec result = sum;
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
#elif defined(__AVX2__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(result) : "x"(a), "x"(b));
#else
    asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b"
        : "+w"(result)
        : "w"(a ^ 0x80808080), "w"(b));
#endif
    sum = result;
  }

  static bool is_present() {
#if defined(__AVX512F__)
    return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX2__)
    return __builtin_cpu_supports("avxvnni");
#else
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  }
};
#endif

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
