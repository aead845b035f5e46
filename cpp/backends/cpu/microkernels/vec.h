#pragma once

// The vector type of the instruction set being compiled. Only sources in this folder include it.
// They call no inline function from elsewhere, std:: included, unless it always inlines: the linker
// would keep one copy of it for all instruction sets.

#include <cstdint>
#include <utility>

#include "backends/cpu/microkernels/isa.h"
#include "backends/cpu/microkernels/post_ops.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define GRAPHKILN_INLINE [[gnu::always_inline]] inline
// For loops of constant length, so that arrays of vectors stay in registers.
#define GRAPHKILN_UNROLL _Pragma("GCC unroll 16")

namespace graphkiln::cpu::GRAPHKILN_ISA {

constexpr Isa kIsa = Isa::GRAPHKILN_ISA;
constexpr int kLanes = kIsa == Isa::Avx512 ? 16 : kIsa == Isa::Avx2 ? 8 : 4;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Vec [[gnu::vector_size(4 * kLanes)]] = float;
using IntVec [[gnu::vector_size(4 * kLanes)]] = int32_t;
using WordVec [[gnu::vector_size(4 * kLanes)]] = uint32_t;  // its arithmetic wraps
using Bits16Vec [[gnu::vector_size(2 * kLanes)]] = uint16_t;

GRAPHKILN_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

GRAPHKILN_INLINE Vec splat(float value) { return value - Vec{}; }
GRAPHKILN_INLINE IntVec bits(Vec v) { return reinterpret_cast<IntVec>(v); }
GRAPHKILN_INLINE Vec from_bits(IntVec v) { return reinterpret_cast<Vec>(v); }

template <class V = Vec>
GRAPHKILN_INLINE V load_as(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}
template <class V>
GRAPHKILN_INLINE void store_as(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}
GRAPHKILN_INLINE Vec load(const float* from) { return load_as(from); }
GRAPHKILN_INLINE void store(float* to, Vec v) { store_as(to, v); }

// All ones in the first `count` lanes.
GRAPHKILN_INLINE IntVec first_lanes(int64_t count) {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return IntVec{I...};
  }(std::make_integer_sequence<int, kLanes>()) < static_cast<int32_t>(count);
}

// The first `count` lanes, from one to all. The others load as zero.
GRAPHKILN_INLINE Vec load(const float* from, int64_t count) {
  if (count == kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(first_lanes(count)));
#else
  return Vec{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
}

GRAPHKILN_INLINE void store(float* to, Vec v, int64_t count) {
  if (count == kLanes) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1U << count) - 1, v);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(to, __m256i(first_lanes(count)), v);
#else
  to[0] = v[0];
  if (count > 1) to[1] = v[1];
  if (count > 2) to[2] = v[2];
#endif
}

// Calls `body(index, lanes)` along `count` elements. Callers are flattened, so that `lanes` is a
// constant except at the end.
template <class Body>
GRAPHKILN_INLINE void for_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

// Both keep a NaN in `v`.
GRAPHKILN_INLINE Vec at_least(Vec v, Vec low) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, low, v);
#elif defined(__AVX2__)
  return _mm256_max_ps(low, v);
#else
  return low > v ? low : v;
#endif
}
GRAPHKILN_INLINE Vec at_most(Vec v, Vec high) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, high, v);
#elif defined(__AVX2__)
  return _mm256_min_ps(high, v);
#else
  return high < v ? high : v;
#endif
}
GRAPHKILN_INLINE Vec clamp(Vec v, float low, float high) {
  return at_most(at_least(v, splat(low)), splat(high));
}
// These keep a NaN in either.
GRAPHKILN_INLINE Vec larger(Vec a, Vec b) { return b != b ? b : at_least(a, b); }
GRAPHKILN_INLINE Vec smaller(Vec a, Vec b) { return b != b ? b : at_most(a, b); }
GRAPHKILN_INLINE Vec abs(Vec v) { return from_bits(bits(v) & INT32_MAX); }
GRAPHKILN_INLINE Vec with_sign_of(Vec size, Vec x) {
  return from_bits(bits(size) | (bits(x) & INT32_MIN));
}

// Combines all lanes, pairwise.
template <int Span = kLanes / 2, class Combine>
GRAPHKILN_INLINE float fold_lanes(Vec v, Combine combine) {
  const Vec partner = [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(v, v, (I ^ Span)...);
  }(std::make_integer_sequence<int, kLanes>());
  if constexpr (Span == 1) {
    return combine(v, partner)[0];
  } else {
    return fold_lanes<Span / 2>(combine(v, partner), combine);
  }
}
GRAPHKILN_INLINE float sum_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return a + b; });
}

// Transposes a square of vectors by swapping ever smaller blocks.
template <int Span = kLanes / 2>
GRAPHKILN_INLINE void transpose(Vec (&rows)[kLanes]) {
  [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
    GRAPHKILN_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      if ((r & Span) != 0) continue;
      const Vec a = rows[r];
      const Vec b = rows[r + Span];
      rows[r] = __builtin_shufflevector(a, b, ((I & Span) != 0 ? I - Span + kLanes : I)...);
      rows[r + Span] = __builtin_shufflevector(a, b, ((I & Span) != 0 ? I + kLanes : I + Span)...);
    }
  }(std::make_integer_sequence<int, kLanes>());
  if constexpr (Span > 1) transpose<Span / 2>(rows);
}

// Lane i of the result combines all lanes of rows[i].
template <int Span = kLanes / 2, class Combine>
GRAPHKILN_INLINE Vec fold_each(Vec (&rows)[kLanes], Combine combine) {
  [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
    GRAPHKILN_UNROLL
    for (int r = 0; r < Span; ++r) {
      const Vec a = rows[r];
      const Vec b = rows[r + Span];
      rows[r] =
          combine(__builtin_shufflevector(a, b, ((I & Span) != 0 ? I - Span + kLanes : I)...),
                  __builtin_shufflevector(a, b, ((I & Span) != 0 ? I + kLanes : I + Span)...));
    }
  }(std::make_integer_sequence<int, kLanes>());
  if constexpr (Span > 1) return fold_each<Span / 2>(rows, combine);
  return rows[0];
}
GRAPHKILN_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  return fold_each(rows, [](Vec a, Vec b) { return a + b; });
}

// Applies `post_ops` to `lanes` sums at a row and column of the output.
GRAPHKILN_INLINE Vec with_post_ops(Vec sum, const PostOps& post_ops, int64_t row, int64_t column,
                                   int64_t lanes) {
  if (post_ops.bias != nullptr) sum += load(post_ops.bias + column, lanes);
  if (post_ops.addend != nullptr)
    sum += load(post_ops.addend + row * post_ops.addend_stride + column, lanes);
  return clamp(sum, post_ops.low, post_ops.high);
}

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
