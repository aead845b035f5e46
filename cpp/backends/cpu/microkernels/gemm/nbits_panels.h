#pragma once

// Panels of weights that stand for (code - zero) * scale, with a scale and a zero for each block of
// a column. Blocks follow one another. Each holds a row of scales, a row of zeros unless they are
// symmetric, and then rows of 32-bit words, each word with unsigned codes of one column. Codes of
// four bits fill the low halves of its bytes, and then the high halves.

#include "backends/cpu/microkernels/bytes.h"
#include "backends/cpu/microkernels/gemm/byte_blocks.h"
#include "backends/cpu/microkernels/gemm/tiles.h"
#include "backends/cpu/microkernels/narrow_floats.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {

constexpr int64_t kRowBytes = kTileColumns * 4;

template <int Bits>
struct CodeLayout {
  static constexpr int kBits = Bits, kPerWord = 32 / Bits, kMiddle = 1 << (Bits - 1);

  bool narrow_scales, symmetric, real_zeros;
  int64_t zeros, words, block_bytes;  // where those start in a block, and where it ends

  [[gnu::always_inline]] explicit CodeLayout(const Panels& p)
      : narrow_scales(p.narrow_scales),
        symmetric(p.symmetric),
        real_zeros(p.has_zeros),
        zeros(kTileColumns * (narrow_scales ? 2 : 4)),
        words(zeros + (symmetric ? 0 : kTileColumns * (real_zeros ? 4 : 1))),
        block_bytes(words + kTileColumns * p.block * Bits / 8) {}

  // The lowest bit of a word's `index`-th code.
  GRAPHKILN_INLINE static int place(int index) { return index % 4 * 8 + index / 4 * 4; }

  // Of the `v`-th vector of columns.
  GRAPHKILN_INLINE Vec scale(const char* block, int v) const {
    return narrow_scales ? load(reinterpret_cast<const Float16*>(block) + v * kLanes)
                         : load_as(block + v * sizeof(Vec));
  }
  GRAPHKILN_INLINE Vec zero(const char* block, int v) const {
    const auto* row = reinterpret_cast<const uint8_t*>(block + zeros);
    return symmetric    ? splat(kMiddle)
           : real_zeros ? load_as(row + v * sizeof(Vec))
                        : to_floats(load_bytes(row + v * kLanes));
  }
};

// The depth is padded to whole blocks of the left operand.
template <int Bits>
int64_t code_panel_bytes(const Panels& p, int64_t) {
  return (p.depth + p.block - 1) / p.block * CodeLayout<Bits>(p).words +
         kTileColumns * ((p.depth + ByteBlock::kSize - 1) & -ByteBlock::kSize) * Bits / 8;
}

// Eight codes of four bits, from the order in which they count to that of a panel.
GRAPHKILN_INLINE uint32_t interleaved(uint32_t word) {
  const uint32_t bytes = (word ^ word >> 8) & 0xff00;
  word ^= bytes | bytes << 8;
  const uint32_t halves = (word ^ word >> 4) & 0x00f000f0;
  return word ^ (halves | halves << 4);
}

// Codes of two bits are stored in four, about the same middle.
template <int Bits>
void pack_codes(const Panels& p, const PanelSource& s, int64_t columns, char* panel) {
  const CodeLayout<Bits> layout(p);
  const int64_t blocks = (p.depth + p.block - 1) / p.block;
  const int shift = layout.kMiddle - (1 << (s.bits - 1));
  __builtin_memset(panel, 0, code_panel_bytes<Bits>(p, columns));
  for (int64_t i = 0; i < blocks; ++i) {
    char* const block = panel + i * layout.block_bytes;
    const int64_t words = least(p.block, p.depth - i * p.block) / layout.kPerWord;
    float scales[kTileColumns] = {};
    for (int64_t c = 0; c < columns; ++c) {
      scales[c] = s.scales[c * blocks + i];
      const float zero = s.zeros != nullptr ? s.zeros[c * blocks + i] + shift : layout.kMiddle;
      if (layout.real_zeros) {
        store_as(block + layout.zeros + 4 * c, zero);
      } else if (!layout.symmetric) {
        store_as(block + layout.zeros + c, static_cast<uint8_t>(zero));
      }
      const uint8_t* from =
          static_cast<const uint8_t*>(s.data) + c * s.column_stride + i * p.block * s.bits / 8;
      for (int64_t w = 0; w < words; ++w, from += s.bits == Bits ? 4 : 2) {
        uint32_t word = s.bits == Bits ? load_as<uint32_t>(from) : 0;
        for (int k = 0; s.bits != Bits && k < 8; ++k)
          word |= ((load_as<uint16_t>(from) >> 2 * k & 3U) + shift) << 4 * k;
        store_as(block + layout.words + w * kRowBytes + 4 * c,
                 Bits == 4 ? interleaved(word) : word);
      }
    }
    for (int c = 0; c < kTileColumns; c += kLanes) {
      if (layout.narrow_scales) {
        store(reinterpret_cast<Float16*>(block) + c, load(scales + c));
      } else {
        store_as(block + 4 * c, load(scales + c));
      }
    }
  }
}

// Applies the post-ops to a row of sums of the panel that starts at `left`, and stores them.
GRAPHKILN_INLINE void store_row(const Tiles& tiles, const Vec (&sums)[kTileVectors], int64_t row,
                                int64_t left) {
  GRAPHKILN_UNROLL
  for (int64_t v = 0; v < kTileVectors; ++v) {
    const int64_t column = left + v * kLanes;
    const int64_t lanes = least(kLanes, tiles.columns - v * kLanes);
    if (lanes <= 0) break;
    store(static_cast<float*>(tiles.c) + row * tiles.c_stride + column,
          with_post_ops(sums[v], tiles.post_ops, row, column, lanes), lanes);
  }
}

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
