#pragma once

// Products of rows and panels in block fixed point. A panel is the rows of its columns, word by
// word. The sum over a block is an exact integer; these are scaled and added up in order, so a
// row's result is the same in any tile.

#include "backends/cpu/microkernels/gemm/fixed_point.h"
#include "backends/cpu/microkernels/gemm/tiles.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {

constexpr int64_t kPanelRowBytes = 4 * kTileColumns;

// Tiles of `Rows` rows times `Count` panels that are `apart` panels from one another.
template <class Format, int Rows, int Count>
struct FixedTile {
  static constexpr int kVectors = Count * kTileVectors;
  using Totals = Vec[Rows][kVectors];

  GRAPHKILN_INLINE static void for_each_sum(auto body) {
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      GRAPHKILN_UNROLL
      for (int v = 0; v < kVectors; ++v) body(r, v);
    }
  }

  // Adds the block of `words` that starts at `k` in the rows, and at `b` in the first panel.
  GRAPHKILN_INLINE static void add_block(const uint32_t* const (&a)[Rows], int64_t k, int64_t words,
                                         const char* b, int64_t gap, Prefetch::Stream& ahead,
                                         Totals& totals) {
    const auto weights = [&](int64_t word, int v) __attribute__((always_inline)) {
      return load_as<WordVec>(b + word * kPanelRowBytes + v / kTileVectors * gap +
                              v % kTileVectors * sizeof(Vec));
    };
    WordVec sums[Rows][kVectors];
    for_each_sum([&](int r, int v) __attribute__((always_inline)) {
      sums[r][v] = Format::kOffset != 0 ? weights(1, v) : WordVec{};
    });
    int64_t word = Format::kHeader;
    const auto add_word = [&]() __attribute__((always_inline)) {
      WordVec w[kVectors];
      GRAPHKILN_UNROLL
      for (int v = 0; v < kVectors; ++v) w[v] = weights(word, v);
      for_each_sum([&](int r, int v) __attribute__((always_inline)) {
        Format::add(sums[r][v], WordVec{} + load_as<uint32_t>(a[r] + k + word), w[v]);
      });
    };
    if constexpr (Count > 1) {
      // The processor fetches ahead best for loads that take short strides.
      for (; word < words; ++word) add_word();
    } else {
      // Whole vectors of words come in fours.
      _Pragma("GCC unroll 2") do {
        GRAPHKILN_UNROLL
        for (int i = 0; i < 4; ++i, ++word) {
          if (i % 2 == 0 || Rows < kTileRows) __builtin_prefetch(ahead.at + i * ahead.step, 0, 2);
          add_word();
        }
        ahead.at += 4 * ahead.step;
      }
      while (word < words);
    }
    ahead.at += Format::kHeader * ahead.step;
    asm volatile("" : : "r"(totals) : "memory");  // the sums need all the registers
    for_each_sum([&](int r, int v) __attribute__((always_inline)) {
      const Vec sum = __builtin_convertvector(Format::total(sums[r][v]), Vec);
      totals[r][v] += sum * Vec(weights(0, v)) * load_as<float>(a[r] + k);
    });
  }

  // Takes the whole tiles from `top` on, and returns where they end.
  [[gnu::noinline]] static int64_t multiply(const Tiles& given, int64_t top, int64_t apart = 0) {
    const Tiles tiles = given;
    const PostOps& post = tiles.post_ops;
    const int64_t gap = Count > 1 ? apart * tiles.panels->panel_bytes : 0;
    const auto column = [&](int v) {
      return tiles.column + v / kTileVectors * apart * kTileColumns + v % kTileVectors * kLanes;
    };
    const auto lanes = [&](int v) {
      return least(kLanes, tiles.columns - v % kTileVectors * kLanes);
    };
    Vec bias[kVectors];
    for (int v = 0; v < kVectors; ++v)
      bias[v] =
          post.bias != nullptr && lanes(v) > 0 ? load(post.bias + column(v), lanes(v)) : Vec{};

    for (; top + Rows <= tiles.rows; top += Rows) {
      float* const c = static_cast<float*>(tiles.c) + top * tiles.c_stride;
      Prefetch::Stream ahead = take_stream(*tiles.prefetch, tiles.taps * tiles.depth);
      Totals totals;
      for_each_sum([&](int r, int v) __attribute__((always_inline)) {
        totals[r][v] = bias[v];
        // The sums come so quickly that their stores would wait for memory.
        if (Count == 1 && v * kLanes % 16 == 0)
          __builtin_prefetch(c + r * tiles.c_stride + column(v), 1);
      });
      const char* b = tiles.b;
      int64_t tap = 0;
      do {
        const uint32_t* a[Rows];
        GRAPHKILN_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const void* piece = tiles.a[tap * tiles.rows + top + r];
          a[r] = static_cast<const uint32_t*>(piece) + tiles.a_offset + tiles.depth;
        }
        int64_t k = -tiles.depth;
        do {
          const int64_t words =
              Format::kBits == 8 ? Format::kAllWords : least(Format::kAllWords, -k);
          add_block(a, k, words, b, gap, ahead, totals);
          k += words;
          b += words * kPanelRowBytes;
        } while (k < 0);
      } while (++tap < tiles.taps);

      const auto finish = [&](bool is_whole, bool adds) __attribute__((always_inline)) {
        for_each_sum([&](int r, int v) __attribute__((always_inline)) {
          const int64_t count = is_whole ? kLanes : lanes(v);
          if (count <= 0) return;
          Vec sum = totals[r][v];
          if (adds) sum += load(post.addend + (top + r) * post.addend_stride + column(v), count);
          store(c + r * tiles.c_stride + column(v), clamp(sum, post.low, post.high), count);
        });
      };
      if (tiles.columns < kTileColumns) {
        finish(false, post.addend != nullptr);
      } else if (post.addend != nullptr) {
        finish(true, true);
      } else {
        finish(true, false);
      }
    }
    return top;
  }
};

template <class Format>
void multiply_fixed(const Tiles& tiles) {
  int64_t top = FixedTile<Format, kTileRows, 1>::multiply(tiles, 0);
  if (top + 2 <= tiles.rows) top = FixedTile<Format, 2, 1>::multiply(tiles, top);
  if (top < tiles.rows) FixedTile<Format, 1, 1>::multiply(tiles, top);
}

template <class Format, int Count = Streams::kMost>
void multiply_fixed_row(const Tiles& tiles, Streams streams) {
  if constexpr (Count > 1) {
    if (streams.count < Count) return multiply_fixed_row<Format, Count - 1>(tiles, streams);
  }
  FixedTile<Format, 1, Count>::multiply(tiles, 0, streams.apart);
}

template <class Format>
void pack_fixed(const Panels& p, const PanelSource& s, int64_t columns, char* panel) {
  const auto* const data = static_cast<const float*>(s.data);
  const int64_t piece = p.depth / p.taps;
  float turned[kTileColumns][Format::kSize] = {};
  uint32_t blocks[kTileColumns * Format::kAllWords];
  for (int64_t tap = 0; tap < p.taps; ++tap) {
    for (int64_t first = 0; first < piece; first += Format::kSize) {
      const int64_t count = least(Format::kSize, piece - first);
      for (int64_t k = 0; k < count; ++k) {
        const float* const row = data + ((first + k) * p.taps + tap) * s.depth_stride;
        for (int64_t c = 0; c < columns; ++c) turned[c][k] = row[c * s.column_stride];
      }
      Rounder<Format, true>::round(turned[0], Format::kSize, kTileColumns, count,
                                   reinterpret_cast<char*>(blocks));
      const int64_t words = Format::kHeader + Format::words_in(count);
      for (int64_t word = 0; word < words; ++word) {
        for (int64_t c = 0; c < kTileColumns; ++c)
          store_as(panel + word * kPanelRowBytes + 4 * c, blocks[c * words + word]);
      }
      // The second word starts each sum off by what the rows' offset will add to it.
      if constexpr (Format::kOffset != 0) {
        for (char* at = panel; at < panel + kPanelRowBytes; at += sizeof(Vec)) {
          WordVec sum{};
          for (int64_t word = Format::kHeader; word < words; ++word) {
            Format::add(sum, WordVec{} + Format::kOffset * 0x01010101U,
                        load_as<WordVec>(at + word * kPanelRowBytes));
          }
          store_as(at + kPanelRowBytes, Format::negated(sum));
        }
      }
      panel += words * kPanelRowBytes;
    }
  }
}

template <class Format>
void unpack_fixed_column(const Panels& p, int64_t column, float* to) {
  const char* const from =
      p.data + column / kTileColumns * p.panel_bytes + column % kTileColumns * 4;
  for (int64_t k = 0; k < p.depth; ++k) {
    const char* const block = from + k / Format::kSize * Format::kAllWords * kPanelRowBytes;
    const int64_t word =
        Format::kHeader + k % Format::kSize / Format::kGroup * Format::kSpan + k % Format::kSpan;
    const int64_t above = 32 - Format::kBits * (1 + k % Format::kGroup / Format::kSpan);
    const auto code =
        static_cast<int32_t>(load_as<uint32_t>(block + word * kPanelRowBytes) << above);
    to[k] = static_cast<float>(code >> (32 - Format::kBits)) * load_as<float>(block);
  }
}

template <class Format>
constexpr MicroKernel fixed_kernel(const char* name, int priority = 0,
                                   bool (*has_features)() = nullptr) {
  return {.name = name,
          .operands = Format::kBits == 16 ? Operands::Rounded16 : Operands::Rounded8,
          .priority = priority,
          .isa = kIsa,
          .has_features = has_features,
          .rows = kTileRows,
          .columns = kTileColumns,
          .lanes = kTileColumns,
          .weight_bits = 32,
          .accumulates = true,
          .slice_step = Format::kAllWords,
          .panel_bytes = [](const Panels& p, int64_t) { return p.steps * kPanelRowBytes; },
          .pack = pack_fixed<Format>,
          .row_bytes = Format::row_bytes,
          .round_rows = Rounder<Format, false>::round,
          .multiply = multiply_fixed<Format>,
          .multiply_row = multiply_fixed_row<Format>,
          .unpack_column = unpack_fixed_column<Format>};
}

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
