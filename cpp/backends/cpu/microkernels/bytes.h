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

#ifdef __AVX512F__
#define GRAPHKILN_WIDEST(name) _mm512_##name
using Integers = __m512i;
#elif defined(__AVX2__)
#define GRAPHKILN_WIDEST(name) _mm256_##name
using Integers = __m256i;
#endif

// Numbers of 32 bits from an operand that may be null.
GRAPHKILN_INLINE Vec load_if(const void* numbers, int64_t at, int64_t lanes) {
  return numbers != nullptr ? load(static_cast<const float*>(numbers) + at, lanes) : Vec{};
}

// Whether a kernel can store these sums straight from its registers, by `store_quantized`.
GRAPHKILN_INLINE bool only_requantizes(const PostOps& post, int64_t columns) {
  return post.requantization != nullptr && post.residual == nullptr && columns % kLanes == 0;
}

// Stores `quantized(steps_of(i))` at `place_of(i)`, for `Count` whole vectors.
template <int Count, int First = 0>
GRAPHKILN_INLINE void store_quantized(auto place_of, auto steps_of, Quantization q) {
#ifdef __AVX2__
  // Four vectors share most of the work.
  constexpr int kEach = kLanes / 4, kLast = Count - 1;
  const auto whole = [&](int i) __attribute__((always_inline)) {
    Integers result;  // the lowest for NaN
    asm("vcvtps2dq %1, %0"
        : "=v"(result)
        : "v"(at_most(steps_of(First + i < kLast ? First + i : kLast), splat(q.high))));
    return result;
  };
  const auto shorts = [&](int i) __attribute__((always_inline)) {
    return GRAPHKILN_WIDEST(adds_epi16)(GRAPHKILN_WIDEST(packs_epi32)(whole(i), whole(i + 1)),
                                        GRAPHKILN_WIDEST(set1_epi16)(static_cast<int16_t>(q.zero)));
  };
  const auto lowest = GRAPHKILN_WIDEST(set1_epi8)(static_cast<char>(quantized(splat(q.low), q)[0]));
  const auto mixed = IntVec(
      GRAPHKILN_WIDEST(max_epu8)(GRAPHKILN_WIDEST(packus_epi16)(shorts(0), shorts(2)), lowest));
  // Packing takes four lanes from each vector in turn.
  const IntVec bytes =
      [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
        return __builtin_shufflevector(mixed, mixed, (I % kEach * 4 + I / kEach)...);
      }(std::make_integer_sequence<int, kLanes>());
  const auto put =
      [&]<int N, int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
        if constexpr (First + N < Count)
          store_as(place_of(First + N), __builtin_shufflevector(bytes, bytes, (I + N * kEach)...));
      };
  [&]<int... N>(std::integer_sequence<int, N...>) __attribute__((always_inline)) {
    (put.template operator()<N>(std::make_integer_sequence<int, kEach>()), ...);
  }(std::make_integer_sequence<int, 4>());
  constexpr int kNext = First + 4;
#else
  store_bytes(place_of(First), quantized(steps_of(First), q), kLanes);
  constexpr int kNext = First + 1;
#endif
  if constexpr (kNext < Count) store_quantized<Count, kNext>(place_of, steps_of, q);
}

struct Rectangle {
  int64_t top, rows, left, columns;
};

// A vector of columns, whose sums are `at(row) + offset`.
template <class At>
struct IntegerSums {
  WordVec offset;
  At at;
};
template <class At>
IntegerSums(WordVec, At) -> IntegerSums<At>;

// Applies the post-ops to integer sums, and stores them in a matrix. `sums_at(c)` gives those that
// are `c` columns from the rectangle's left.
GRAPHKILN_INLINE void store_integer_sums(const PostOps& post, void* matrix, int64_t stride,
                                         Rectangle part, auto sums_at) {
  const auto for_sums = [&](auto* result, auto write) {
    for_vectors(part.columns, [&](int64_t c, int64_t lanes) {
      const int64_t column = part.left + c;
      const auto sums = sums_at(c);
      const auto offset = WordVec(load_if(post.offsets, column, lanes)) + sums.offset;
      const Vec scale = load_if(post.scales, column, lanes);
      const Vec bias = load_if(post.bias, column, lanes);
      for (int64_t row = part.top; row < part.top + part.rows; ++row) {
        const auto sum = IntVec(sums.at(row) + offset);
        write(result + row * stride + column, sum, to_floats(sum) * scale + bias,
              row * post.addend_stride + column, lanes);
      }
    });
  };
  if (post.requantization != nullptr) {
    for_sums(static_cast<uint8_t*>(matrix), [&, q = *post.requantization](uint8_t* y, IntVec,
                                                                          Vec real, int64_t at,
                                                                          int64_t lanes) {
      IntVec result = quantized(real, q.own);
      if (post.residual != nullptr) {
        const Vec other = to_floats(load_bytes(post.residual + at, lanes)) * q.factor + q.offset;
        result = quantized(to_floats(result) * q.own_factor + other, q.sum);
      }
      store_bytes(y, result, lanes);
    });
  } else if (post.scales != nullptr) {
    for_sums(static_cast<float*>(matrix),
             [&](float* y, IntVec, Vec real, int64_t at, int64_t lanes) {
               if (post.addend != nullptr) real += load(post.addend + at, lanes);
               store(y, clamp(real, post.low, post.high), lanes);
             });
  } else {
    for_sums(static_cast<int32_t*>(matrix),
             [](int32_t* y, IntVec sum, Vec, int64_t, int64_t lanes) {
               __builtin_memcpy(y, &sum, lanes * sizeof *y);
             });
  }
}

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
