// Rows of `ByteBlock`s times block-quantized weights. The sum over half a block of the row is an
// exact integer. These are scaled and added up in order, so a row's result is the same in any tile.

#include "backends/cpu/microkernels/gemm/dots.h"
#include "backends/cpu/microkernels/gemm/nbits_panels.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {
namespace {

constexpr int kWords = ByteBlock::kSize / 4;
// Each half of a block has its own sums, so half as many rows fill the registers.
constexpr int kRows = kTileRows / 2, kBandRows = 32 * kRows;

// A `Dot` here takes the weights' codes as its unsigned operand. Its `total` ends half a block.
template <class Base>
struct Whole : Base {
  GRAPHKILN_INLINE static IntVec total(WordVec sum) { return IntVec(sum); }
};

#ifdef __AVX2__
// For codes of four bits. Their sums fit 16 bits: 8 * 15 * 127 is 15,240.
struct Short {
  static constexpr int kParts = 1, kShift = 0;
  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec codes, WordVec x, int) {
    sum = WordVec(UnsignedShortVec(sum) + byte_pair_sums(codes, x));
  }
  GRAPHKILN_INLINE static IntVec total(WordVec sum) {
    return IntVec(pair_sums(ShortVec(sum), ShortVec{} + 1));
  }
};
#else
using Short = Whole<Widened>;
#endif

#if defined(__AVX2__) && !defined(__AVX512F__)
// For codes of eight bits, whose signs move to the row. A pair fits 16 bits: 2 * 128 * 127.
struct Long {
  static constexpr int kParts = 1, kShift = kSignBit;
  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec codes, WordVec x, int) {
    const auto weights = __m256i(codes ^ 0x80808080);
    const auto pairs = byte_pair_sums(WordVec(_mm256_abs_epi8(weights)),
                                      WordVec(_mm256_sign_epi8(__m256i(x), weights)));
    sum += pair_sums(ShortVec(pairs), ShortVec{} + 1);
  }
  GRAPHKILN_INLINE static IntVec total(WordVec sum) { return IntVec(sum); }
};
#else
using Long = Whole<Widened>;
#endif

// The weights that meet one block of a row, where they are packed.
template <int Bits>
struct Packed {
  const CodeLayout<Bits>& layout;
  const char *block, *rows;

  // With a byte for each code.
  GRAPHKILN_INLINE WordVec codes(int word, int v) const {
    const auto words = load_as<WordVec>(rows + word * Bits / 8 * kRowBytes + v * sizeof(Vec));
    return Bits == 8 ? words : words >> word % 2 * 4 & 0x0f0f0f0f;
  }
  GRAPHKILN_INLINE Vec scale(int v) const { return layout.scale(block, v); }
  GRAPHKILN_INLINE Vec zero(int v) const { return layout.zero(block, v); }

  GRAPHKILN_INLINE Packed moved(int64_t bytes) const {
    return {layout, block + bytes, rows + bytes};
  }
  GRAPHKILN_INLINE void advance() {
    rows += Bits * kRowBytes;
    if (rows != block + layout.block_bytes) return;
    block = rows;
    rows += layout.words;
  }
};

// The same, unpacked for many rows to share.
struct Unpacked {
  WordVec words[kWords][kTileVectors];
  Vec scales[kTileVectors], zeros[kTileVectors];

  GRAPHKILN_INLINE WordVec codes(int word, int v) const { return words[word][v]; }
  GRAPHKILN_INLINE Vec scale(int v) const { return scales[v]; }
  GRAPHKILN_INLINE Vec zero(int v) const { return zeros[v]; }

  GRAPHKILN_INLINE void set(const auto& packed) {
    GRAPHKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      GRAPHKILN_UNROLL
      for (int word = 0; word < kWords; ++word) words[word][v] = packed.codes(word, v);
      scales[v] = packed.scale(v);
      zeros[v] = packed.zero(v);
    }
  }
};

template <class Dot, int Rows>
GRAPHKILN_INLINE void add_block(const ByteBlock* const (&x)[Rows], int64_t block,
                                const auto& weights, Vec (*totals)[kTileVectors]) {
  WordVec sums[Rows][kTileVectors][2] = {};
  GRAPHKILN_UNROLL
  for (int word = 0; word < kWords; ++word) {
    WordVec codes[kTileVectors];
    GRAPHKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) codes[v] = weights.codes(word, v);
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const WordVec bytes = WordVec{} + load_as<uint32_t>(x[r][block].codes + 4 * word);
      GRAPHKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        WordVec& sum = sums[r][v][2 * word / kWords];
        GRAPHKILN_UNROLL
        for (int part = 0; part < Dot::kParts; ++part) Dot::add(sum, codes[v], bytes, part);
        asm volatile("" : GRAPHKILN_PINNED(sum));  // or the additions are put off, and spill
      }
    }
  }
  GRAPHKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const float first_scale = x[r][block].scales[0];
    const float second_scale = x[r][block].scales[1];
    const float row_sum = x[r][block].sum;
    GRAPHKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      Vec sum = (weights.zero(v) - Dot::kShift) * row_sum;
      asm("" : GRAPHKILN_PINNED(sum));  // so that all tiles fuse the same products
      sum = to_floats(Dot::total(sums[r][v][0])) * first_scale - sum;
      sum += to_floats(Dot::total(sums[r][v][1])) * second_scale;
      totals[r][v] += sum * weights.scale(v);
    }
  }
}

GRAPHKILN_INLINE int64_t blocks_in(const Panels& p) {
  return (p.depth + ByteBlock::kSize - 1) / ByteBlock::kSize;
}

template <int Bits, class Dot>
[[gnu::flatten]] void multiply_row(const Tiles& tiles, Streams streams) {
  const CodeLayout<Bits> layout(*tiles.panels);
  const ByteBlock* const x[] = {static_cast<const ByteBlock*>(tiles.a[0])};
  const int64_t gap = streams.apart * tiles.panels->panel_bytes;
  const int64_t blocks = blocks_in(*tiles.panels);
  Vec totals[Streams::kMost][kTileVectors] = {};
  Packed<Bits> weights{layout, tiles.b, tiles.b + layout.words};
  for (int64_t block = 0; block < blocks; ++block, weights.advance()) {
    for (int64_t s = 0; s < streams.count; ++s)
      add_block<Dot>(x, block, weights.moved(s * gap), &totals[s]);
  }
  for (int64_t s = 0; s < streams.count; ++s)
    store_row(tiles, totals[s], 0, tiles.column + s * streams.apart * kTileColumns);
}

template <class Dot, int Rows>
[[gnu::noinline]] void multiply_tile(const void* const* a, int64_t rows, int64_t first,
                                     const Unpacked* slice, int64_t blocks,
                                     Vec (*totals)[kTileVectors]) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_tile<Dot, Rows - 1>(a, rows, first, slice, blocks, totals);
  }
  const ByteBlock* x[Rows];
  GRAPHKILN_UNROLL
  for (int r = 0; r < Rows; ++r) x[r] = static_cast<const ByteBlock*>(a[r]) + first;
  for (int64_t block = 0; block < blocks; ++block) add_block<Dot>(x, block, slice[block], totals);
}

template <int Bits, class Dot>
[[gnu::flatten]] void multiply(const Tiles& given) {
  constexpr int64_t kSliceBlocks = (12 << 10) / sizeof(Unpacked);  // a part of the first level
  const Tiles tiles = given;
  const CodeLayout<Bits> layout(*tiles.panels);
  const int64_t blocks = blocks_in(*tiles.panels);
  Unpacked slice[kSliceBlocks];
  Vec totals[kBandRows][kTileVectors];
  for (int64_t top = 0; top < tiles.rows; top += kBandRows) {
    const int64_t rows = least(kBandRows, tiles.rows - top);
    __builtin_memset(totals, 0, rows * sizeof totals[0]);
    Packed<Bits> weights{layout, tiles.b, tiles.b + layout.words};
    for (int64_t first = 0; first < blocks; first += kSliceBlocks) {
      const int64_t count = least(kSliceBlocks, blocks - first);
      for (int64_t i = 0; i < count; ++i, weights.advance()) slice[i].set(weights);
      for (int64_t r = 0; r < rows; r += kRows)
        multiply_tile<Dot, kRows>(tiles.a + top + r, rows - r, first, slice, count, totals + r);
    }
    for (int64_t r = 0; r < rows; ++r) store_row(tiles, totals[r], top + r, tiles.column);
  }
}

template <int Bits, class Dot>
constexpr MicroKernel kernel(const char* name, bool (*has_features)() = nullptr) {
  return {.name = name,
          .operands = Bits == 4 ? Operands::I8xQ4 : Operands::I8xQ8,
          .priority = has_features != nullptr ? 1 : 0,
          .isa = kIsa,
          .has_features = has_features,
          .rows = kRows,
          .columns = kTileColumns,
          .lanes = kTileColumns,
          .weight_bits = Bits,
          .panel_bytes = code_panel_bytes<Bits>,
          .pack = pack_codes<Bits>,
          .row_bytes = ByteBlock::row_bytes,
          .round_rows = ByteBlock::round_rows,
          .multiply = multiply<Bits, Dot>,
          .multiply_row = multiply_row<Bits, Dot>};
}

constexpr MicroKernel kQ4 = kernel<4, Short>("i8q4"), kQ8 = kernel<8, Long>("i8q8");
const MicroKernelEntry q4(kQ4), q8(kQ8);

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kIsArm = kIsa == Isa::Baseline;
constexpr MicroKernel kFusedQ4 =
    kernel<4, Whole<Fused>>(kIsArm ? "i8q4-dotprod" : "i8q4-vnni", Fused::is_present);
constexpr MicroKernel kFusedQ8 =
    kernel<8, Whole<Fused>>(kIsArm ? "i8q8-dotprod" : "i8q8-vnni", Fused::is_present);
const MicroKernelEntry fused_q4(kFusedQ4), fused_q8(kFusedQ8);
#endif

}  // namespace
}  // namespace graphkiln::cpu::GRAPHKILN_ISA
