// Float32 rows times block-quantized weights.

#include "backends/cpu/microkernels/gemm/nbits_panels.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {
namespace {

constexpr int64_t kPrefetchBytes = 2048;

// The entry of a table of 16 that the low four bits of each lane pick.
GRAPHKILN_INLINE Vec look_up(const float* table, WordVec codes) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(codes), load(table));
#elif defined(__AVX2__)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), __m256i(codes)),
                          _mm256_permutevar8x32_ps(load(table + 8), __m256i(codes)),
                          Vec(codes << 28));
#else
  codes &= 15;
  return Vec{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
#endif
}

// A kind of codes gives the `value` of each word's `index`-th code, and the `zero` of those values.
template <int Bits>
struct Linear : CodeLayout<Bits> {
  using CodeLayout<Bits>::CodeLayout;

  GRAPHKILN_INLINE Vec value(WordVec words, int index) const {
    static constexpr float kCount[]{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    words >>= this->place(index);
    return kIsa == Isa::Avx512 && Bits == 4 ? look_up(kCount, words)
                                            : to_floats(IntVec(words & ((1 << Bits) - 1)));
  }
};

struct Codebook : CodeLayout<4> {
  const float* table;

  [[gnu::always_inline]] explicit Codebook(const Panels& p) : CodeLayout(p), table(p.codebook) {}

  GRAPHKILN_INLINE Vec value(WordVec words, int index) const {
    return look_up(table, words >> place(index));
  }
  GRAPHKILN_INLINE static Vec zero(const char*, int) { return Vec{}; }
};

// Adds up `x` times the values of one block, in a sum for each place in half a word. Where that
// saves shifts, a code stays in its place, and so is too large by a power of two.
template <class Codes>
GRAPHKILN_INLINE void sum_block(const Codes& codes, const char* row, const float* x, int64_t count,
                                Vec (&totals)[kTileVectors]) {
  constexpr int kBits = Codes::kBits, kPlaces = 16 / kBits, kMask = (1 << kBits) - 1;
  constexpr bool kStays = !requires { codes.table; } && !(kIsa == Isa::Avx512 && kBits == 4);
  Vec sums[kPlaces][kTileVectors] = {};
  for (const float* const end = x + count; x < end; x += Codes::kPerWord, row += kRowBytes) {
    GRAPHKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const auto words = load_as<WordVec>(row + v * sizeof(Vec));
      GRAPHKILN_UNROLL
      for (int i = 0; i < Codes::kPerWord; ++i) {
        const int place = Codes::place(i);
        sums[place % 16 / kBits][v] +=
            x[i] * (kStays ? to_floats(IntVec(words >> (place & 16) & kMask << place % 16))
                           : codes.value(words, i));
      }
    }
  }
  GRAPHKILN_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    totals[v] = sums[0][v];
    GRAPHKILN_UNROLL
    for (int i = 1; i < kPlaces; ++i)
      totals[v] += sums[i][v] * (kStays ? 1.0F / (1 << i * kBits) : 1);
  }
}

template <class Codes>
[[gnu::flatten]] void widen(const Panels& p, const char* panel, int64_t, int64_t first,
                            int64_t count, float* to) {
  const Codes layout(p);
  constexpr int kCodes = Codes::kPerWord;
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
          store(to + i * kTileColumns + v * kLanes, (layout.value(words, i) - zero) * scale);
      }
    }
  }
}

// Calls `body(k, weights)` with each row of a panel, as floats.
template <class Codes>
GRAPHKILN_INLINE void for_widened_rows(const Panels& p, const char* panel, auto body) {
  constexpr int64_t kRows = 32;
  float rows[kRows][kTileColumns];
  for (int64_t first = 0; first < p.depth; first += kRows) {
    const int64_t count = least(kRows, p.depth - first);
    widen<Codes>(p, panel, kTileColumns, first, count, rows[0]);
    for (int64_t k = 0; k < count; ++k) body(first + k, rows[k]);
  }
}

template <class Codes>
void unpack_column(const Panels& p, int64_t column, float* to) {
  for_widened_rows<Codes>(p, p.data + column / kTileColumns * p.panel_bytes,
                          [&](int64_t k, const float* row) { to[k] = row[column % kTileColumns]; });
}

// The zeros come off each block's sum, which is quick, but makes NaN of an infinity and can
// overflow early. So sums that are not finite are done again, the plain way.
template <class Codes>
[[gnu::flatten]] void multiply_panels(const Tiles& tiles, int64_t row, Streams streams) {
  const Panels p = *tiles.panels;
  const Codes layout(p);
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
      sum_block(layout, block + layout.words, x + first, count, sums);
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
      for_widened_rows<Codes>(p, tiles.b + s * gap, [&](int64_t k, const float* weights) {
        for (int v = 0; v < kTileVectors; ++v) plain[v] += x[k] * load(weights + v * kLanes);
      });
      __builtin_memcpy(totals[s], plain, sizeof plain);
    }
    store_row(tiles, totals[s], row, tiles.column + s * streams.apart * kTileColumns);
  }
}

template <class Codes>
void multiply(const Tiles& tiles) {
  for (int64_t row = 0; row < tiles.rows; ++row) multiply_panels<Codes>(tiles, row, {});
}

template <class Codes>
void multiply_row(const Tiles& tiles, Streams streams) {
  multiply_panels<Codes>(tiles, 0, streams);
}

template <class Codes>
constexpr MicroKernel kernel(const char* name, Operands operands) {
  return {.name = name,
          .operands = operands,
          .isa = kIsa,
          .rows = 1,
          .columns = kTileColumns,
          .lanes = kTileColumns,
          .weight_bits = Codes::kBits,
          .panel_bytes = code_panel_bytes<Codes::kBits>,
          .pack = pack_codes<Codes::kBits>,
          .multiply = multiply<Codes>,
          .multiply_row = multiply_row<Codes>,
          .widen = widen<Codes>,
          .unpack_column = unpack_column<Codes>,
          .most_direct_rows = 3};
}

constexpr MicroKernel kQ4 = kernel<Linear<4>>("q4", Operands::F32xQ4);
constexpr MicroKernel kQ8 = kernel<Linear<8>>("q8", Operands::F32xQ8);
constexpr MicroKernel kCodebook = kernel<Codebook>("codebook", Operands::F32xCodebook);
const MicroKernelEntry q4(kQ4), q8(kQ8), codebook(kCodebook);

}  // namespace
}  // namespace graphkiln::cpu::GRAPHKILN_ISA
