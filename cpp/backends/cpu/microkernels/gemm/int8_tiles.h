#pragma once

// Unsigned bytes times signed ones, with exact 32-bit sums, for any instruction that adds up the
// four products of two words. A panel holds a row with each column's sum, a row of zero points,
// then for each word of the left operand a row of words, and last each such row's saturation class.

#include "backends/cpu/microkernels/bytes.h"
#include "backends/cpu/microkernels/gemm/tiles.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {

constexpr int64_t kWordBytes = 4;
// Sums are stored this many rows at a time.
constexpr int64_t kBandRows = int64_t{4} * kTileRows;
using Band = int32_t[kBandRows][kTileColumns];

// How far a word's products can be summed in 16 bits, in all columns of a panel.
enum Saturation : uint8_t { kSafeWithNextWord, kSafeInPairs, kUnsafe };
// Two weights whose sum is within this cannot saturate a 16-bit sum of their products.
constexpr int kLargestPair = 128;

GRAPHKILN_INLINE int64_t words_in(int64_t bytes) { return (bytes + kWordBytes - 1) / kWordBytes; }

inline int64_t int8_panel_bytes(const Panels& p, int64_t columns) {
  const int64_t words = p.taps * words_in(p.depth / p.taps);
  return (2 + words) * padded(columns) * kWordBytes + (words + 63) / 64 * 64;
}

inline void pack_int8(const Panels& p, const PanelSource& s, int64_t columns, char* panel) {
  const int64_t piece = p.depth / p.taps;
  const int64_t stride = padded(columns) * kWordBytes;
  const int flip = s.is_unsigned ? kSignBit : 0;
  __builtin_memset(panel, 0, int8_panel_bytes(p, columns));
  for (int64_t c = 0; c < columns; ++c) {
    const auto* from = static_cast<const uint8_t*>(s.data) + c * s.column_stride;
    const int32_t zero = static_cast<int32_t>(s.zeros[c]) - flip;
    char* to = panel + 2 * stride + c * kWordBytes;
    char* saturation = panel + (2 + p.taps * words_in(piece)) * stride;
    uint32_t sum = 0;
    for (int64_t tap = 0; tap < p.taps; ++tap, from += piece) {
      int earlier_up[2] = {}, earlier_down[2] = {};
      for (int64_t k = 0; k < piece; k += kWordBytes, to += stride, ++saturation) {
        int8_t word[kWordBytes] = {};
        for (int64_t i = 0; i < least(kWordBytes, piece - k); ++i)
          sum += (word[i] = static_cast<int8_t>(from[k + i] ^ flip)) - zero;
        store_as(to, load_as<int32_t>(word));
        for (int pair = 0; pair < 2; ++pair) {
          const int first = word[2 * pair], second = word[2 * pair + 1];
          const int up = (first > 0 ? first : 0) + (second > 0 ? second : 0);
          const int down = up - first - second;
          if (up > kLargestPair || down > kLargestPair) *saturation = kUnsafe;
          if (k > 0 && saturation[-1] != kUnsafe &&
              (up + earlier_up[pair] > kLargestPair || down + earlier_down[pair] > kLargestPair))
            saturation[-1] = kSafeInPairs;
          earlier_up[pair] = up;
          earlier_down[pair] = down;
        }
      }
    }
    store_as(panel + c * kWordBytes, sum);
    store_as(panel + stride + c * kWordBytes, zero);
  }
}

// Takes the zero points off some rows' sums, applies the post-ops, and stores them. The kernel has
// taken `shift` off each byte of the rows.
[[gnu::flatten]] inline void store_band(const Tiles& given, int32_t (*band)[kTileColumns],
                                        int64_t top, int64_t rows, int32_t shift) {
  const Tiles tiles = given;
  const int64_t width = padded(tiles.columns);
  const auto by_column = [&](int64_t c) { return load_as<WordVec>(tiles.b + c * kWordBytes); };
  for (int64_t row = 0; row < rows && tiles.row_sums != nullptr; ++row) {
    for (int64_t c = 0; c < width; c += kLanes) {
      store_as(band[row] + c, load_as<WordVec>(band[row] + c) -
                                  by_column(width + c) * uint32_t(tiles.row_sums[top + row]));
    }
  }
  const auto sums_at = [&](int64_t c) {
    const auto offset = by_column(c) * uint32_t(shift - tiles.post_ops.a_zero);
    return IntegerSums{offset, [=](int64_t row) { return load_as<WordVec>(band[row - top] + c); }};
  };
  store_integer_sums(tiles.post_ops, tiles.c, tiles.c_stride,
                     {top, rows, tiles.column, tiles.columns}, sums_at);
}

// A `Dot` is as in dots.h. One that can saturate names a `Safe` one, and can also `add_two` words
// at once.
template <class Dot, int Rows, int Vectors>
GRAPHKILN_INLINE void add_word(WordVec (&sums)[Rows][Vectors], const uint8_t* (&a)[Rows],
                               int64_t& k, const char*& b) {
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
        WordVec sum = sums[r][v];
        Dot::add(sum, x, weights[v], part);
#ifdef __x86_64__
        asm volatile("" : "+v"(sum));  // or the additions are put off, and spill
#endif
        sums[r][v] = sum;
      }
    }
  }
}

// What makes bytes of a panel's sums, by vector of columns.
struct Requantizer {
  WordVec offsets[kTileVectors];
  Vec scales[kTileVectors], biases[kTileVectors];
};

// Leaves its sums in `to`, or with a `requantizer` stores the result.
template <class Dot, int Rows, int Vectors>
[[gnu::noinline]] void multiply_words(const Tiles& tiles, int64_t top, int32_t* to,
                                      const Requantizer* requantizer) {
  // The flat tile may repeat the last row.
  const auto row_of = [&](int r) {
    return Rows < kTileRows ? least(top + r, tiles.rows - 1) : top + r;
  };
  WordVec sums[Rows][Vectors] = {};
  const int64_t words = words_in(tiles.depth);
  const char* b = tiles.b + 2 * Vectors * sizeof(WordVec);
  const char* saturation = b + tiles.taps * words * Vectors * sizeof(WordVec);
  const Prefetch::Stream stream = take_stream(*tiles.prefetch, tiles.taps * words);
  const char* ahead = stream.at;
  int64_t tap = 0;
  do {
    const uint8_t* a[Rows];
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const void* piece = tiles.a[tap * tiles.rows + row_of(r)];
      a[r] = static_cast<const uint8_t*>(piece) + words * kWordBytes;
    }
    int64_t k = -words * kWordBytes;
    const auto step = [&]() __attribute__((always_inline)) {
      __builtin_prefetch(ahead, 0, 2);
      ahead += stream.step;
      b += Vectors * sizeof(WordVec);
      k += kWordBytes;
      ++saturation;
    };
    do {
      if constexpr (!requires { typename Dot::Safe; }) {
        add_word<Dot>(sums, a, k, b);
      } else if (*saturation == kSafeWithNextWord && k < -kWordBytes) {
        Dot::add_two(sums, a, k, b);
        step();
      } else if (*saturation != kUnsafe) {
        add_word<Dot>(sums, a, k, b);
      } else {
        add_word<typename Dot::Safe>(sums, a, k, b);
      }
      step();
    } while (k < 0);
  } while (++tap < tiles.taps);

  if (requantizer != nullptr) {
    uint8_t* rows[Rows];
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r)
      rows[r] = static_cast<uint8_t*>(tiles.c) + row_of(r) * tiles.c_stride + tiles.column;
    const auto steps = [&](int i) __attribute__((always_inline)) {
      const int v = i % Vectors;
      return to_floats(IntVec(sums[i / Vectors][v] + requantizer->offsets[v])) *
                 requantizer->scales[v] +
             requantizer->biases[v];
    };
    return store_quantized<Rows * Vectors>(
        [&](int i)
            __attribute__((always_inline)) { return rows[i / Vectors] + i % Vectors * kLanes; },
        steps, tiles.post_ops.requantization->own);
  }
  GRAPHKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GRAPHKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) store_as(to + r * kTileColumns + v * kLanes, sums[r][v]);
  }
}

template <class Dot, int Vectors = kTileVectors>
void multiply_int8(const Tiles& tiles) {
  if constexpr (Vectors > 1) {
    if (tiles.columns <= (Vectors - 1) * kLanes) return multiply_int8<Dot, Vectors - 1>(tiles);
  }
  const PostOps& post = tiles.post_ops;
  Requantizer own;
  const Requantizer* const requantizer =
      only_requantizes(post, tiles.columns) && tiles.row_sums == nullptr ? &own : nullptr;
  for (int v = 0; v < Vectors && requantizer != nullptr; ++v) {
    const int64_t column = tiles.column + v * kLanes;
    own.offsets[v] =
        WordVec(load_if(post.offsets, column, kLanes)) +
        load_as<WordVec>(tiles.b + v * sizeof(WordVec)) * uint32_t(Dot::kShift - post.a_zero);
    own.scales[v] = load_if(post.scales, column, kLanes);
    own.biases[v] = load_if(post.bias, column, kLanes);
  }
  alignas(Vec) Band band;
  for (int64_t top = 0; top < tiles.rows; top += kBandRows) {
    const int64_t rows = least(kBandRows, tiles.rows - top);
    int64_t row = 0;
    for (; row + kTileRows <= rows; row += kTileRows)
      multiply_words<Dot, kTileRows, Vectors>(tiles, top + row, band[row], requantizer);
    for (; row < rows; row += 2)
      multiply_words<Dot, 2, Vectors>(tiles, top + row, band[row], requantizer);
    if (requantizer == nullptr) store_band(tiles, band, top, rows, Dot::kShift);
  }
}

// One row is bound by memory, so it can afford a `Dot` that never saturates.
template <class Dot, int Count = Streams::kMost>
void multiply_int8_row(const Tiles& tiles, Streams streams) {
  if constexpr (requires { typename Dot::Safe; }) {
    multiply_int8_row<typename Dot::Safe>(tiles, streams);
  } else {
    if constexpr (Count > 1) {
      if (streams.count < Count) return multiply_int8_row<Dot, Count - 1>(tiles, streams);
    }
    constexpr int64_t kRowBytes = kTileColumns * kWordBytes;
    const int64_t gap = streams.apart * tiles.panels->panel_bytes;
    const auto* a = static_cast<const uint8_t*>(tiles.a[0]);
    const char* b = tiles.b + 2 * kRowBytes;
    WordVec sums[Count][kTileVectors] = {};
    for (int64_t k = 0; k < tiles.depth; k += kWordBytes, b += kRowBytes) {
      const WordVec x = WordVec{} + load_as<uint32_t>(a + k);
      GRAPHKILN_UNROLL
      for (int s = 0; s < Count; ++s) {
        GRAPHKILN_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const auto weights = load_as<WordVec>(b + s * gap + v * sizeof(WordVec));
          GRAPHKILN_UNROLL
          for (int part = 0; part < Dot::kParts; ++part) Dot::add(sums[s][v], x, weights, part);
        }
      }
    }
    alignas(Vec) Band band;
    Tiles panel = tiles;
    GRAPHKILN_UNROLL
    for (int s = 0; s < Count; ++s) {
      GRAPHKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) store_as(band[s] + v * kLanes, sums[s][v]);
    }
    for (int s = 0; s < Count; ++s, panel.b += gap, panel.column += streams.apart * kTileColumns)
      store_band(panel, band + s, 0, 1, Dot::kShift);
  }
}

template <class Dot>
void sum_rows(const Panels& p, const void* const* a, int64_t rows, int32_t* to) {
  const int64_t piece = p.depth / p.taps;
  for (int64_t row = 0; row < rows; ++row) {
    WordVec sums{};
    uint32_t sum = 0;
    for (int64_t tap = 0; tap < p.taps; ++tap) {
      const auto* x = static_cast<const uint8_t*>(a[tap * rows + row]);
      int64_t k = 0;
      for (; k + kLanes * kWordBytes <= piece; k += kLanes * kWordBytes) {
        for (int part = 0; part < Dot::kParts; ++part)
          Dot::add(sums, load_as<WordVec>(x + k), WordVec{} + 0x01010101, part);
      }
      for (; k < piece; ++k) sum += x[k] - Dot::kShift;
    }
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    to[row] = static_cast<int32_t>(sum);
  }
}

template <class Dot>
constexpr MicroKernel int8_kernel(const char* name, int priority = 0,
                                  bool (*has_features)() = nullptr) {
  return {.name = name,
          .operands = Operands::U8xI8,
          .priority = priority,
          .isa = kIsa,
          .has_features = has_features,
          .rows = kTileRows,
          .columns = kTileColumns,
          .lanes = kLanes,
          .weight_bits = 8,
          .depth_step = kWordBytes,
          .speed = 32,
          .panel_bytes = int8_panel_bytes,
          .pack = pack_int8,
          .multiply = multiply_int8<Dot>,
          .multiply_row = multiply_int8_row<Dot>,
          .sum_rows = sum_rows<Dot>};
}

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
