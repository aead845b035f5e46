// Float32 rows times block-quantized weights.

#include "backends/cpu/microkernels/gemm/nbits_panels.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {
namespace {

constexpr int64_t kPrefetchBytes = 2048;

// The `index`-th code of each word.
template <int Bits>
GRAPHKILN_INLINE Vec code(WordVec words, int index) {
  words >>= CodeLayout<Bits>::place(index);
#ifdef __AVX512F__
  if constexpr (Bits == 4) {
    const Vec values{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(words), values);
  }
#endif
  return to_floats(IntVec(words & ((1 << Bits) - 1)));
}

// Adds up `x` times the codes of one block. To save shifts, a code stays where it is in its half of
// the word, and so is too large by a power of two; each place has a sum of its own.
template <int Bits>
GRAPHKILN_INLINE void sum_block(const char* row, const float* x, int64_t count,
                                Vec (&totals)[kTileVectors]) {
  constexpr int kPlaces = 16 / Bits, kMask = (1 << Bits) - 1;
  Vec sums[kPlaces][kTileVectors] = {};
  for (const float* const end = x + count; x < end; x += 32 / Bits, row += kRowBytes) {
    GRAPHKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const auto words = load_as<WordVec>(row + v * sizeof(Vec));
      GRAPHKILN_UNROLL
      for (int i = 0; i < 32 / Bits; ++i) {
        const int place = CodeLayout<Bits>::place(i);
        sums[place % 16 / Bits][v] +=
            x[i] * to_floats(IntVec(words >> (place & 16) & kMask << place % 16));
      }
    }
  }
  GRAPHKILN_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    totals[v] = sums[0][v];
    GRAPHKILN_UNROLL
    for (int i = 1; i < kPlaces; ++i) totals[v] += sums[i][v] * (1.0F / (1 << i * Bits));
  }
}

template <int Bits>
[[gnu::flatten]] void widen(const Panels& p, const char* panel, int64_t, int64_t first,
                            int64_t count, float* to) {
  const CodeLayout<Bits> layout(p);
  constexpr int kCodes = layout.kPerWord;
  for (int64_t k = first; k < first + count;) {
    const char* block = panel + k / p.block * layout.block_bytes;
    const char* row = block + layout.words + k % p.block / kCodes * kRowBytes;
    const int64_t end = least(first + count, (k / p.block + 1) * p.block);
    for (; k < end; k += kCodes, row += kRowBytes, to += kCodes * kTileColumns) {
      for (int v = 0; v < kTileVectors; ++v) {
        __builtin_prefetch(row + v * sizeof(Vec) + kPrefetchBytes);
        const auto words = load_as<WordVec>(row + v * sizeof(Vec));
        const Vec zero = layout.zero(block, v);
        const Vec scale = layout.scale(block, v);
        GRAPHKILN_UNROLL
        for (int i = 0; i < kCodes; ++i)
          store(to + i * kTileColumns + v * kLanes, (code<Bits>(words, i) - zero) * scale);
      }
    }
  }
}

// Calls `body(k, weights)` with each row of a panel, as floats.
template <int Bits>
GRAPHKILN_INLINE void for_widened_rows(const Panels& p, const char* panel, auto body) {
  constexpr int64_t kRows = 32;
  float rows[kRows][kTileColumns];
  for (int64_t first = 0; first < p.depth; first += kRows) {
    const int64_t count = least(kRows, p.depth - first);
    widen<Bits>(p, panel, kTileColumns, first, count, rows[0]);
    for (int64_t k = 0; k < count; ++k) body(first + k, rows[k]);
  }
}

template <int Bits>
void unpack_column(const Panels& p, int64_t column, float* to) {
  for_widened_rows<Bits>(p, p.data + column / kTileColumns * p.panel_bytes,
                         [&](int64_t k, const float* row) { to[k] = row[column % kTileColumns]; });
}

// The zeros come off each block's sum, which is quick, but makes NaN of an infinity and can
// overflow early. So sums that are not finite are done again, the plain way.
template <int Bits>
[[gnu::flatten]] void multiply_panels(const Tiles& tiles, int64_t row, Streams streams) {
  const Panels p = *tiles.panels;
  const CodeLayout<Bits> layout(p);
  const auto* const x = static_cast<const float*>(tiles.a[row]);
  const int64_t gap = streams.apart * p.panel_bytes;
  Vec totals[Streams::kMost][kTileVectors] = {};
  const char* blocks = tiles.b;
  for (int64_t first = 0; first < p.depth; first += p.block, blocks += layout.block_bytes) {
    const int64_t count = least(p.block, p.depth - first);
    Vec x_sums{};
    for_vectors(count, [&](int64_t k, int64_t lanes) { x_sums += load(x + first + k, lanes); });
    const float x_sum = sum_lanes(x_sums);
    for (int64_t s = 0; s < streams.count; ++s) {
      const char* block = blocks + s * gap;
      Vec sums[kTileVectors];
      sum_block<Bits>(block + layout.words, x + first, count, sums);
      GRAPHKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        totals[s][v] += (sums[v] - layout.zero(block, v) * x_sum) * layout.scale(block, v);
    }
  }
  for (int64_t s = 0; s < streams.count; ++s) {
    Vec all{};
    for (const Vec total : totals[s]) all += total;
    if (!__builtin_isfinite(sum_lanes(all))) {
      Vec plain[kTileVectors] = {};
      for_widened_rows<Bits>(p, tiles.b + s * gap, [&](int64_t k, const float* weights) {
        for (int v = 0; v < kTileVectors; ++v) plain[v] += x[k] * load(weights + v * kLanes);
      });
      __builtin_memcpy(totals[s], plain, sizeof plain);
    }
    store_row(tiles, totals[s], row, tiles.column + s * streams.apart * kTileColumns);
  }
}

template <int Bits>
void multiply(const Tiles& tiles) {
  for (int64_t row = 0; row < tiles.rows; ++row) multiply_panels<Bits>(tiles, row, {});
}

template <int Bits>
void multiply_row(const Tiles& tiles, Streams streams) {
  multiply_panels<Bits>(tiles, 0, streams);
}

template <int Bits>
constexpr MicroKernel kKernel{.name = Bits == 4 ? "q4" : "q8",
                              .operands = Bits == 4 ? Operands::F32xQ4 : Operands::F32xQ8,
                              .isa = kIsa,
                              .rows = 1,
                              .columns = kTileColumns,
                              .lanes = kTileColumns,
                              .weight_bits = Bits,
                              .panel_bytes = code_panel_bytes<Bits>,
                              .pack = pack_codes<Bits>,
                              .multiply = multiply<Bits>,
                              .multiply_row = multiply_row<Bits>,
                              .widen = widen<Bits>,
                              .unpack_column = unpack_column<Bits>,
                              .most_direct_rows = 3};
const MicroKernelEntry q4(kKernel<4>), q8(kKernel<8>);

}  // namespace
}  // namespace graphkiln::cpu::GRAPHKILN_ISA
