#include "backends/cpu/simd/integer.h"

#include "backends/cpu/simd/bytes.h"
#include "backends/cpu/simd/matrix.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;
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

// The ways to add the four products of two words to a sum, in `kParts` steps.

// The even bytes and then the odd ones, in 16 bits each.
struct Widened {
  static constexpr int kParts = 2;
  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b, int part) {
    const auto left = part == 0 ? UnsignedShortVec(a) & 255 : UnsignedShortVec(a) >> 8;
    const auto right = part == 0 ? UnsignedShortVec(b) << 8 : UnsignedShortVec(b);
    sum += pair_sums(ShortVec(left), ShortVec(right) >> 8);
  }
};

#ifdef __AVX2__
// Saturates on a pair of weights beyond `kLargestPair`.
struct Paired {
  static constexpr int kParts = 1;
  GRAPHKILN_INLINE static ShortVec pairs(WordVec a, WordVec b) {
#ifdef __AVX512F__
    return ShortVec(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#else
    return ShortVec(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#endif
  }
  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b, int) {
    sum += pair_sums(pairs(a, b), ShortVec{} + 1);
  }
};
#else
using Paired = Widened;
#endif

// One instruction that only some processors have. It is in assembly so that the compiler, which is
// not told of the extension, cannot use it elsewhere.
#if defined(__AVX2__) || (defined(__aarch64__) && defined(__linux__))
struct Fused {
  static constexpr int kParts = 1;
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
};
#else
using Fused = Widened;
#endif

bool has_fused() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX2__)
  // A wider processor only gets here under a cap, which asks for plain AVX2.
  return __builtin_cpu_supports("avxvnni") && !__builtin_cpu_supports("avx512f");
#elif defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

template <class Dot, int Rows, int Vectors>
GRAPHKILN_INLINE void add_word(WordVec (&sums)[Rows][Vectors], const uint8_t* (&a)[Rows],
                               int64_t& k, const int8_t*& b) {
  GRAPHKILN_UNROLL
  for (int part = 0; part < Dot::kParts; ++part) {
    // Loading again is cheaper than the registers that the first part's operands would hold.
    if (Dot::kParts > 1) asm volatile("" : "+r"(b), "+r"(k));
    WordVec weights[Vectors];
    GRAPHKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) weights[v] = load_as<WordVec>(b + v * sizeof(WordVec));
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const WordVec x = WordVec{} + load_as<uint32_t>(a[r] + k);
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Dot::add(sums[r][v], x, weights[v], part);
#ifdef __x86_64__
        asm volatile("" : "+v"(sums[r][v]));  // or the additions are put off, and spill
#endif
      }
    }
  }
}

// Two words with one widening between them.
template <class Dot, int Rows, int Vectors>
GRAPHKILN_INLINE void add_two_words(WordVec (&sums)[Rows][Vectors], const uint8_t* (&a)[Rows],
                                    int64_t k, const int8_t*& b) {
  GRAPHKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    asm volatile("" : "+r"(b));  // no registers are left for the weights
    const WordVec first = WordVec{} + load_as<uint32_t>(a[r] + k);
    const WordVec second = WordVec{} + load_as<uint32_t>(a[r] + k + kWordBytes);
    GRAPHKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const auto pairs = [&](WordVec x, int index) __attribute__((always_inline)) {
        return UnsignedShortVec(Dot::pairs(x, load_as<WordVec>(b + index * sizeof(WordVec))));
      };
      sums[r][v] +=
          pair_sums(ShortVec(pairs(first, v) + pairs(second, Vectors + v)), ShortVec{} + 1);
#ifdef __x86_64__
      asm volatile("" : "+v"(sums[r][v]));
#endif
    }
  }
}

// `Safe` takes the words that would saturate `Dot`.
template <class Dot, class Safe, int Rows, int Vectors>
[[gnu::noinline]] void multiply_rows(const IntegerTile& tile, int64_t first, const char* ahead) {
  WordVec sums[Rows][Vectors] = {};
  const int8_t* b = tile.b;
  const uint8_t* reach = tile.reaches;
  const int64_t bytes = tile.words * kWordBytes;
  const int64_t prefetch_step = tile.prefetch_step;
  int64_t tap = 0;
  do {
    const uint8_t* a[Rows];
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r)
      a[r] = tile.a[tap * tile.a_stride + least(first + r, tile.rows - 1)] + bytes;
    int64_t k = -bytes;
    const auto step = [&]() __attribute__((always_inline)) {
      __builtin_prefetch(ahead, 0, 2);
      ahead += prefetch_step;
      b += Vectors * sizeof(WordVec);
      k += kWordBytes;
      ++reach;
    };
    do {
      if constexpr (std::is_same_v<Dot, Safe>) {
        add_word<Dot>(sums, a, k, b);
      } else if (*reach == kWithNextWord && k < -kWordBytes) {
        add_two_words<Dot>(sums, a, k, b);
        step();
      } else if (*reach != kNotAtAll) {
        add_word<Dot>(sums, a, k, b);
      } else {
        add_word<Safe>(sums, a, k, b);
      }
      step();
    } while (k < 0);
  } while (++tap < tile.taps);

  int32_t* const to = tile.sums + first * kSumStride;
  GRAPHKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GRAPHKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const WordVec sum = sums[r][v];
      __builtin_memcpy(to + r * kSumStride + v * kLanes, &sum, sizeof sum);
    }
  }
}

template <class Dot, class Safe, int Vectors = kPanelVectors>
void multiply(const IntegerTile& tile) {
  if constexpr (Vectors > 1) {
    if (tile.vectors < Vectors) return multiply<Dot, Safe, Vectors - 1>(tile);
  }
  const char* ahead = tile.prefetch;
  int64_t row = 0;
  for (; row + kTileRows - 1 <= tile.rows; row += kTileRows) {
    multiply_rows<Dot, Safe, kTileRows, Vectors>(tile, row, ahead);
    ahead += tile.prefetch_step * tile.taps * tile.words;
  }
  for (; row < tile.rows; row += 2) multiply_rows<Dot, Safe, 2, Vectors>(tile, row, ahead);
}

[[gnu::flatten]] void multiply_channels(const IntegerTile& given, int64_t first, int64_t count) {
  constexpr int kRows = 4;
  const IntegerTile tile = given;
  for (int64_t row = 0; row < tile.rows; row += kRows) {
    const int64_t last = least(kRows, tile.rows - row) - 1;
    for_vectors(count, [&](int64_t column, int64_t lanes) {
      WordVec sums[kRows] = {};
      for (int64_t tap = 0; tap < tile.taps; ++tap) {
        const auto weights =
            load_as<WordVec>(tile.b + (tap * tile.vectors * kLanes + column) * kWordBytes);
        const uint8_t* const* a = tile.a + tap * tile.a_stride + row;
        GRAPHKILN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const auto x = WordVec(load_bytes(a[least(r, last)] + first + column, lanes));
#ifdef __SSE2__
          sums[r] += pair_sums(ShortVec(x), ShortVec(weights));  // quicker than in 32 bits
#else
          sums[r] += x * weights;
#endif
        }
      }
      GRAPHKILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const WordVec sum = sums[r];
        __builtin_memcpy(tile.sums + (row + least(r, last)) * kSumStride + column, &sum,
                         sizeof sum);
      }
    });
  }
}

// `writer(column, lanes)` returns what takes each row's corrected sums at that column.
template <class Writer>
GRAPHKILN_INLINE void for_sums(const Sums& given, Writer writer) {
  const Sums s = given;
  for_vectors(s.columns, [&](int64_t column, int64_t lanes) {
    const WordVec offset = load_as<WordVec>(s.offsets + column) -
                           load_as<WordVec>(s.column_sums + column) * uint32_t(s.zero);
    const auto weight_zeros = load_as<WordVec>(s.weight_zeros + column);
    const auto write = writer(column, lanes);
    for (int64_t row = 0; row < s.rows; ++row) {
      WordVec sum = load_as<WordVec>(s.data + row * kSumStride + column) + offset;
      if (s.row_sums != nullptr) sum -= weight_zeros * uint32_t(s.row_sums[row * kSumStride]);
      write(row, IntVec(sum));
    }
  });
}

[[gnu::flatten]] void store_sums(const Sums& sums, int32_t* y, int64_t stride) {
  for_sums(sums, [=](int64_t column, int64_t lanes) {
    return [=](int64_t row, IntVec sum) {
      __builtin_memcpy(y + row * stride + column, &sum, lanes * sizeof *y);
    };
  });
}

[[gnu::flatten]] void store_reals(const Sums& sums, const float* scales, const Finish& finish,
                                  float* y, int64_t stride) {
  for_sums(sums, [=](int64_t column, int64_t lanes) {
    return [=, scale = load(scales + column, lanes)](int64_t row, IntVec sum) {
      store(y + row * stride + column, finished(to_floats(sum) * scale, finish, row, column, lanes),
            lanes);
    };
  });
}

[[gnu::flatten]] void store_levels(const Sums& sums, const float* scales, const float* bias,
                                   const Levels& levels, const Residual& residual, uint8_t* y,
                                   int64_t stride) {
  for_sums(sums, [=](int64_t column, int64_t lanes) {
    return [=, scale = load(scales + column, lanes), shift = load(bias + column, lanes)](
               int64_t row, IntVec sum) {
      const int64_t at = row * stride + column;
      IntVec result = to_levels(to_floats(sum) * scale + shift, levels);
      if (residual.other != nullptr) {
        const Vec other =
            to_floats(load_bytes(residual.other + at, lanes)) * residual.factor + residual.offset;
        result = to_levels(to_floats(result) * residual.own_factor + other, residual.levels);
      }
      store_bytes(y + at, result, lanes);
    };
  });
}

}  // namespace

template <>
IntegerRoutines IntegerRoutines::built_for<kIsa>() {
  const bool fused = has_fused();
  return {kLanes,
          int64_t{kPanelVectors} * kLanes,
          fused && kIsa == Isa::Baseline ? kSignBit : 0,
          fused ? cpu::multiply<Fused, Fused> : cpu::multiply<Paired, Widened>,
          cpu::multiply_channels,
          cpu::store_sums,
          cpu::store_reals,
          cpu::store_levels};
}

}  // namespace graphkiln::cpu
