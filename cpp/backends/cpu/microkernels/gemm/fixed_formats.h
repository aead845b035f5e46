#pragma once

// The forms of block fixed point, each for one way of multiplying integers. Additions are in
// assembly, or the compiler moves the sums from register to register.

#include "backends/cpu/microkernels/gemm/dots.h"
#include "backends/cpu/microkernels/gemm/fixed_point.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {

#ifdef __x86_64__
// Rounding 256 codes adds at most 8 to their norm, and 46,340 squared fits 32 bits.
template <bool IsFused>
struct Fixed16 : BlockShape<16, 256, 1> {
  static constexpr float kLargest = INT16_MAX, kNorm = 46330;
  static constexpr bool kSumsHalves = false;
  static constexpr int kOffset = 0;

  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b) {
    WordVec result = sum;
    if constexpr (kIsa == Isa::Baseline) {
      result += pair_sums(ShortVec(a), ShortVec(b));
    } else if constexpr (!IsFused) {
      asm volatile("vpaddd %1, %0, %0" : "+v"(result) : "v"(pair_sums(ShortVec(a), ShortVec(b))));
    } else if constexpr (kIsa == Isa::Avx512) {
      asm("vpdpwssd %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
    } else {
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(result) : "x"(a), "x"(b));
    }
    sum = result;
  }
  GRAPHKILN_INLINE static IntVec total(WordVec sum) { return IntVec(sum); }
};
#endif

#ifdef __AVX2__
// Each half of a word keeps a sum of its own in 16 bits, which saves widening after every step.
// Rounding a half's codes adds at most 2 to their norm, and 181 squared fits. The rows' offset
// wraps around and cancels. No two neighbouring weights add up to over 128, so their pair cannot
// saturate.
struct Fixed8InHalves : BlockShape<8, 32, 2> {
  static constexpr float kLargest = INT8_MAX, kNorm = 179;
  static constexpr bool kSumsHalves = true;
  static constexpr int kOffset = kSignBit;

  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b) {
    WordVec result = sum;
    asm volatile("vpaddw %1, %0, %0" : "+v"(result) : "v"(byte_pair_sums(a, b)));
    sum = result;
  }
  GRAPHKILN_INLINE static WordVec negated(WordVec sum) { return WordVec(-UnsignedShortVec(sum)); }
  GRAPHKILN_INLINE static IntVec total(WordVec sum) {
    return IntVec(pair_sums(ShortVec(sum), ShortVec{} + 1));
  }
};
#endif

#if defined(__AVX2__) || defined(__aarch64__)
// With 32-bit sums, any 64 bytes will do.
struct Fixed8 : BlockShape<8, 64, Fused::kShift != 0 ? 1 : 2> {
  static constexpr float kLargest = INT8_MAX, kNorm = 46330;
  static constexpr bool kSumsHalves = false;
  static constexpr int kOffset = kSignBit - Fused::kShift;

  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b) {
    Fused::add(sum, a ^ Fused::kShift * 0x01010101U, b, 0);
  }
  GRAPHKILN_INLINE static WordVec negated(WordVec sum) { return -sum; }
  GRAPHKILN_INLINE static IntVec total(WordVec sum) { return IntVec(sum); }
};
#endif

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
