// Float32 rows times weights that stand for (code - zero) * scale, with a scale and a zero for each
// block of a column. In a panel, blocks follow one another. Each holds a row of scales, a row of
// zeros, and then rows of 32-bit words, each word with consecutive signed codes of one column.

#include "backends/cpu/microkernels/bytes.h"
#include "backends/cpu/microkernels/gemm/tiles.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {
namespace {

constexpr int64_t kRowBytes = kTileColumns * 4;
constexpr int64_t kPrefetchBytes = 2048;

// The `index`-th code of each word.
template <int Bits>
GRAPHKILN_INLINE Vec code(WordVec words, int index) {
#ifdef __AVX512F__
  if constexpr (Bits == 4) {
    const Vec values{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(words >> (Bits * index)), values);
  }
#endif
  return to_floats(IntVec(words << (32 - Bits * (index + 1))) >> (32 - Bits));
}

// Whole zeros are bytes, larger by `kSignBit`.
GRAPHKILN_INLINE int64_t header_bytes(const Panels& p) {
  return kRowBytes + (p.has_zeros ? kRowBytes : kTileColumns);
}

template <int Bits>
GRAPHKILN_INLINE int64_t block_bytes(const Panels& p) {
  return header_bytes(p) + kTileColumns * p.block * Bits / 8;
}

GRAPHKILN_INLINE Vec scale_of(const char* block, int v) { return load_as(block + v * sizeof(Vec)); }
GRAPHKILN_INLINE Vec zero_of(const Panels& p, const char* block, int v) {
  const auto* zeros = reinterpret_cast<const uint8_t*>(block + kRowBytes);
  return p.has_zeros ? load_as(zeros + v * sizeof(Vec))
                     : to_floats(load_bytes(zeros + v * kLanes) - kSignBit);
}

template <int Bits>
int64_t panel_bytes(const Panels& p, int64_t) {
  return (p.depth + p.block - 1) / p.block * header_bytes(p) + kTileColumns * p.depth * Bits / 8;
}

// Codes become signed by losing half their range. Those of two bits are stored in four.
template <int Bits>
void pack(const Panels& p, const PanelSource& s, int64_t columns, char* panel) {
  const int64_t blocks = (p.depth + p.block - 1) / p.block;
  const int middle = 1 << (s.bits - 1);
  __builtin_memset(panel, 0, panel_bytes<Bits>(p, columns));
  for (int64_t c = 0; c < columns; ++c) {
    const uint8_t* from = static_cast<const uint8_t*>(s.data) + c * s.column_stride;
    char* block = panel;
    for (int64_t i = 0; i < blocks; ++i, block += block_bytes<Bits>(p)) {
      const float zero = s.zeros != nullptr ? s.zeros[c * blocks + i] - middle : 0;
      store_as(block + 4 * c, s.scales[c * blocks + i]);
      if (p.has_zeros) {
        store_as(block + kRowBytes + 4 * c, zero);
      } else {
        block[kRowBytes + c] = static_cast<char>(static_cast<int>(zero) + kSignBit);
      }
      for (int64_t w = 0; w < least(p.block, p.depth - i * p.block) * Bits / 32; ++w) {
        uint32_t word = s.bits == Bits ? load_as<uint32_t>(from) : 0;
        for (int k = 0; s.bits != Bits && k < 8; ++k)
          word |= ((load_as<uint16_t>(from) >> 2 * k & 3U) + 6) << 4 * k;
        from += s.bits == Bits ? 4 : 2;
        store_as(block + header_bytes(p) + w * kRowBytes + 4 * c,
                 word ^ (Bits == 4 ? 0x88888888U : 0x80808080U));
      }
    }
  }
}

// Adds up `x` times `weight(code, vector)` over one block.
template <int Bits, class Weight>
GRAPHKILN_INLINE void sum_block(const char* row, const float* x, int64_t count, Weight weight,
                                Vec (&sums)[2][kTileVectors]) {
  for (const float* at = x; at < x + count; at += 32 / Bits, row += kRowBytes) {
    WordVec words[kTileVectors];
    GRAPHKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      words[v] = load_as<WordVec>(row + v * sizeof(Vec));
      if (v * sizeof(Vec) % 64 == 0) __builtin_prefetch(row + v * sizeof(Vec) + kPrefetchBytes);
    }
    GRAPHKILN_UNROLL
    for (int i = 0; i < 32 / Bits; ++i) {
      GRAPHKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        sums[i % 2][v] += at[i] * weight(code<Bits>(words[v], i), v);
    }
  }
}

// `Exact` takes the zeros off each code. Otherwise they come off each block's sum, which is quicker
// but makes NaN of an infinity. Returns false if that may have happened.
template <int Bits, bool Exact>
[[gnu::flatten]] bool multiply_row(const Tiles& tiles, int64_t row) {
  const Panels p = *tiles.panels;
  const auto* const x = static_cast<const float*>(tiles.a[row]);
  Vec totals[kTileVectors] = {};
  const char* block = tiles.b;
  for (int64_t first = 0; first < p.depth; first += p.block, block += block_bytes<Bits>(p)) {
    const int64_t count = least(p.block, p.depth - first);
    Vec sums[2][kTileVectors] = {};  // two, to hide the latency of an addition
    const auto weight = [&](Vec code, int v) { return Exact ? code - zero_of(p, block, v) : code; };
    sum_block<Bits>(block + header_bytes(p), x + first, count, weight, sums);
    Vec x_sums{};
    for_vectors(count, [&](int64_t k, int64_t lanes) { x_sums += load(x + first + k, lanes); });
    const float x_sum = Exact ? 0 : sum_lanes(x_sums);
    GRAPHKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      totals[v] += (sums[0][v] + sums[1][v] - zero_of(p, block, v) * x_sum) * scale_of(block, v);
  }
  Vec all{};
  for (const Vec total : totals) all += total;
  if (!Exact && __builtin_isnan(sum_lanes(all))) return false;
  GRAPHKILN_UNROLL
  for (int64_t v = 0; v < kTileVectors; ++v) {
    const int64_t column = tiles.column + v * kLanes;
    const int64_t lanes = least(kLanes, tiles.columns - v * kLanes);
    if (lanes <= 0) break;
    store(static_cast<float*>(tiles.c) + row * tiles.c_stride + column,
          with_post_ops(totals[v], tiles.post_ops, row, column, lanes), lanes);
  }
  return true;
}

template <int Bits>
void multiply(const Tiles& tiles) {
  for (int64_t row = 0; row < tiles.rows; ++row) {
    if (!multiply_row<Bits, false>(tiles, row)) multiply_row<Bits, true>(tiles, row);
  }
}

template <int Bits>
[[gnu::flatten]] void widen(const Panels& panels, const char* panel, int64_t, int64_t first,
                            int64_t count, float* to) {
  constexpr int kCodes = 32 / Bits;
  const Panels p = panels;
  for (int64_t k = first; k < first + count;) {
    const char* block = panel + k / p.block * block_bytes<Bits>(p);
    const char* row = block + header_bytes(p) + k % p.block / kCodes * kRowBytes;
    const int64_t end = least(first + count, (k / p.block + 1) * p.block);
    for (; k < end; k += kCodes, row += kRowBytes, to += kCodes * kTileColumns) {
      for (int v = 0; v < kTileVectors; ++v) {
        __builtin_prefetch(row + v * sizeof(Vec) + kPrefetchBytes);
        const auto words = load_as<WordVec>(row + v * sizeof(Vec));
        const Vec zero = zero_of(p, block, v);
        const Vec scale = scale_of(block, v);
        GRAPHKILN_UNROLL
        for (int i = 0; i < kCodes; ++i)
          store(to + i * kTileColumns + v * kLanes, (code<Bits>(words, i) - zero) * scale);
      }
    }
  }
}

template <int Bits>
constexpr MicroKernel kKernel{.name = Bits == 4 ? "q4" : "q8",
                              .operands = Bits == 4 ? Operands::F32xQ4 : Operands::F32xQ8,
                              .isa = kIsa,
                              .rows = 1,
                              .columns = kTileColumns,
                              .lanes = kTileColumns,
                              .weight_bits = Bits,
                              .panel_bytes = panel_bytes<Bits>,
                              .pack = pack<Bits>,
                              .multiply = multiply<Bits>,
                              .widen = widen<Bits>,
                              .most_direct_rows = 3};
const MicroKernelEntry q4(kKernel<4>), q8(kKernel<8>);

}  // namespace
}  // namespace graphkiln::cpu::GRAPHKILN_ISA
