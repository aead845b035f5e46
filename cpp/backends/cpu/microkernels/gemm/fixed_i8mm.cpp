// Block fixed point on ARM's SMMLA, which multiplies eight bytes of two rows by eight bytes of two
// columns. A panel is the rows of its columns: in each block the scales, and then the codes eight
// bytes at a time.

#ifdef __aarch64__

#include "backends/cpu/microkernels/gemm/fixed_formats.h"
#include "backends/cpu/microkernels/gemm/tiles.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {
namespace {

using ByteVec [[gnu::vector_size(16)]] = int8_t;
using LongVec [[gnu::vector_size(16)]] = uint64_t;

constexpr int kRun = 8;  // the bytes of a row that one instruction takes
constexpr int kScaleBytes = sizeof(float), kColumnPairs = kTileColumns / 2;

bool has_i8mm() { return (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0; }

// Adds to the lanes (row 0, column 0), (0, 1), (1, 0) and (1, 1).
GRAPHKILN_INLINE void add_products(IntVec& sum, LongVec rows, LongVec columns) {
  IntVec result = sum;
  asm volatile(".arch armv8.2-a+i8mm\nsmmla %0.4s, %1.16b, %2.16b"
               : "+w"(result)
               : "w"(rows), "w"(columns));
  sum = result;
}

// A format's `multiply` calls `sweep(i, j, prefetches)` to add the products of the rows' i-th
// bytes and the columns' j-th to the sums, and `shift()` to divide the sums by 256.
struct Bytes : Fixed8 {
  static constexpr auto round = Rounder<Fixed8, false>::round;

  GRAPHKILN_INLINE static void multiply(auto sweep, auto) { sweep(0, 0, true); }

  static float code(auto byte, int64_t k) {
    return byte(k / kGroup * kGroup + k % kLanes * kPerWord + k % kGroup / kLanes);
  }
};

// A 16-bit code is two signed bytes, `high + low / 256` times the scale. Eight high bytes are
// followed by their low ones. The product of two low bytes is about as small as the rounding error,
// so three products of bytes will do. BFMMLA would take two, but rounds eight times as coarsely as
// float16. A sum stays below 2^24 without a bound on the norm.
struct SplitShorts : BlockShape<16, 256, 1> {
  static constexpr float kLargest = INT8_MAX * 256 + INT8_MAX, kNorm = 0x1p20F;
  static constexpr bool kSumsHalves = false;
  static constexpr int kOffset = 0;

  static void round(const float* x, int64_t stride, int64_t rows, int64_t count, char* to) {
    // A few rows at a time, which are still in the cache when they are split.
    for (int64_t top = 0; top < rows; top += kLanes) {
      const int64_t some = least(kLanes, rows - top);
      Rounder<SplitShorts, false>::round(x + top * stride, stride, some, count, to);
      for (int64_t row = 0; row < some; ++row) {
        for (int64_t first = 0; first < count; first += kSize)
          to = split(to, words_in(least(kSize, count - first)));
      }
    }
  }

  GRAPHKILN_INLINE static void multiply(auto sweep, auto shift) {
    sweep(0, 1, true);
    sweep(1, 0, true);
    shift();
    sweep(0, 0, false);
  }

  static float code(auto byte, int64_t k) {
    const int64_t high = k / kRun * 2 * kRun + k % kRun;
    return byte(high) + byte(high + kRun) / 256;
  }

 private:
  // Returns the end of the block.
  static char* split(char* block, int64_t words) {
    store_as(block, load_as<float>(block) * 256);
    char* const end = block + kScaleBytes + 4 * words;
    for (char* at = block + kScaleBytes; at < end; at += sizeof(ShortVec)) {
      const auto codes = load_as<ShortVec>(at);
      // The high byte makes up for a low one that reads as negative.
      store_as(at, __builtin_shufflevector(ByteVec(codes + 128), ByteVec(codes), 1, 5, 9, 13, 3, 7,
                                           11, 15, 16, 20, 24, 28, 18, 22, 26, 30));
    }
    return end;
  }
};

// `Pairs` pairs of rows. An odd row at the end is paired with itself.
template <class Format, int Pairs>
[[gnu::noinline]] void multiply_pairs(const Tiles& tiles, int64_t top) {
  const auto for_each_sum = [](auto body) __attribute__((always_inline)) {
    GRAPHKILN_UNROLL
    for (int c = 0; c < kColumnPairs; ++c) {
      GRAPHKILN_UNROLL
      for (int p = 0; p < Pairs; ++p) body(p, c);
    }
  };
  const int64_t rows = least(2 * Pairs, tiles.rows - top);
  Prefetch::Stream ahead = take_stream(*tiles.prefetch, tiles.taps * tiles.depth);
  const char* b = tiles.b;
  Vec totals[Pairs][kColumnPairs];
  for_each_sum([&](int p, int c) __attribute__((always_inline)) { totals[p][c] = Vec{}; });
  for (int64_t tap = 0; tap < tiles.taps; ++tap) {
    const char* a[2 * Pairs];
    GRAPHKILN_UNROLL
    for (int r = 0; r < 2 * Pairs; ++r) {
      const void* piece = tiles.a[tap * tiles.rows + top + least(r, rows - 1)];
      a[r] = static_cast<const char*>(piece) + 4 * tiles.a_offset;
    }
    for (int64_t done = 0; done < tiles.depth; done += Format::kAllWords) {
      const int64_t bytes = 4 * least(Format::kAllWords, tiles.depth - done);
      IntVec sums[Pairs][kColumnPairs];
      for_each_sum([&](int p, int c) __attribute__((always_inline)) { sums[p][c] = IntVec{}; });
      const auto sweep = [&](int i, int j, bool prefetches) __attribute__((always_inline)) {
        int64_t at = kScaleBytes + i * kRun;
        const char* columns = b + (kScaleBytes + j * kRun) * kTileColumns;
        constexpr int kStep = kRun * Format::kBits / 8;
        do {
          for (int word = 0; prefetches && word < kRun / 4; ++word, ahead.at += ahead.step)
            __builtin_prefetch(ahead.at, 0, 2);
          LongVec pairs[Pairs];
          GRAPHKILN_UNROLL
          for (int p = 0; p < Pairs; ++p) {
            pairs[p] =
                LongVec{load_as<uint64_t>(a[2 * p] + at), load_as<uint64_t>(a[2 * p + 1] + at)};
          }
          for_each_sum([&](int p, int c) __attribute__((always_inline)) {
            add_products(sums[p][c], pairs[p], load_as<LongVec>(columns + c * sizeof(LongVec)));
          });
          columns += kStep * kTileColumns;
          at += kStep;
        } while (at < bytes);
      };
      Format::multiply(sweep, [&]() __attribute__((always_inline)) {
        for_each_sum([&](int p, int c)
                         __attribute__((always_inline)) { sums[p][c] = (sums[p][c] + 128) >> 8; });
      });
      ahead.at += ahead.step;
      asm volatile("" : : "r"(totals) : "memory");  // the sums need all the registers
      Vec row_scales[Pairs];
      GRAPHKILN_UNROLL
      for (int p = 0; p < Pairs; ++p) {
        const auto upper = load_as<float>(a[2 * p]);
        const auto lower = load_as<float>(a[2 * p + 1]);
        row_scales[p] = Vec{upper, upper, lower, lower};
      }
      Vec scales;
      for_each_sum([&](int p, int c) __attribute__((always_inline)) {
        if (p == 0) scales = Vec(LongVec{} + load_as<uint64_t>(b + 2 * c * kScaleBytes));
        totals[p][c] += to_floats(sums[p][c]) * scales * row_scales[p];
      });
      GRAPHKILN_UNROLL
      for (const char*& row : a) row += bytes;
      b += bytes * kTileColumns;
    }
  }

  const PostOps post = tiles.post_ops;
  const int64_t left = tiles.column;
  const int64_t columns = tiles.columns;
  for (int64_t r = 0; r < rows; ++r) {
    float* const to = static_cast<float*>(tiles.c) + (top + r) * tiles.c_stride + left;
    for_vectors(columns, [&](int64_t c, int64_t lanes) __attribute__((always_inline)) {
      const Vec* const two = totals[r / 2] + c / 2;
      const auto sum = Vec(LongVec{LongVec(two[0])[r % 2], LongVec(two[1])[r % 2]});
      store(to + c, with_post_ops(sum, post, top + r, left + c, lanes), lanes);
    });
  }
}

template <class Format, int Pairs = kTileRows / 2>
void multiply(const Tiles& tiles, int64_t top) {
  for (; tiles.rows - top >= 2 * Pairs - 1; top += 2 * Pairs)
    multiply_pairs<Format, Pairs>(tiles, top);
  if constexpr (Pairs > 1) multiply<Format, Pairs - 1>(tiles, top);
}

template <class Format>
void pack(const Panels& p, const PanelSource& s, int64_t columns, char* panel) {
  const auto* const data = static_cast<const float*>(s.data);
  const int64_t piece = p.depth / p.taps;
  float turned[kTileColumns][Format::kSize] = {};
  char blocks[kTileColumns * 4 * Format::kAllWords];
  for (int64_t tap = 0; tap < p.taps; ++tap) {
    for (int64_t first = 0; first < piece; first += Format::kSize) {
      const int64_t count = least(Format::kSize, piece - first);
      for (int64_t k = 0; k < count; ++k) {
        const float* const row = data + ((first + k) * p.taps + tap) * s.depth_stride;
        for (int64_t c = 0; c < columns; ++c) turned[c][k] = row[c * s.column_stride];
      }
      Format::round(turned[0], Format::kSize, kTileColumns, count, blocks);
      const int64_t bytes = Format::row_bytes(count);
      for (int64_t c = 0; c < kTileColumns; ++c) {
        const char* const block = blocks + c * bytes;
        store_as(panel + c * kScaleBytes, load_as<float>(block));
        for (int64_t at = kScaleBytes; at < bytes; at += kRun)
          store_as(panel + at * kTileColumns + c * kRun, load_as<uint64_t>(block + at));
      }
      panel += bytes * kTileColumns;
    }
  }
}

template <class Format>
void unpack_column(const Panels& p, int64_t column, float* to) {
  const char* const panel = p.data + column / kTileColumns * p.panel_bytes;
  const int64_t c = column % kTileColumns;
  for (int64_t k = 0; k < p.depth; ++k) {
    const char* const block = panel + k / Format::kSize * 4 * Format::kAllWords * kTileColumns;
    const auto byte = [&](int64_t i) -> float {
      return load_as<int8_t>(block + (kScaleBytes + i / kRun * kRun) * kTileColumns + c * kRun +
                             i % kRun);
    };
    to[k] = Format::code(byte, k % Format::kSize) * load_as<float>(block + c * kScaleBytes);
  }
}

template <class Format>
constexpr MicroKernel i8mm_kernel(const char* name, Operands operands) {
  return {.name = name,
          .operands = operands,
          .priority = 2,
          .isa = kIsa,
          .has_features = has_i8mm,
          .rows = kTileRows,
          .columns = kTileColumns,
          .lanes = kTileColumns,
          .weight_bits = 32,
          .accumulates = true,
          .slice_step = Format::kAllWords,
          .panel_bytes = [](const Panels& p, int64_t) { return p.steps * 4 * kTileColumns; },
          .pack = pack<Format>,
          .row_bytes = Format::row_bytes,
          .round_rows = Format::round,
          .multiply = [](const Tiles& tiles) { multiply<Format>(tiles, 0); },
          .unpack_column = unpack_column<Format>};
}

constexpr MicroKernel k16 = i8mm_kernel<SplitShorts>("fixed16-i8mm", Operands::Rounded16);
constexpr MicroKernel k8 = i8mm_kernel<Bytes>("fixed8-i8mm", Operands::Rounded8);
const MicroKernelEntry fixed16(k16), fixed8(k8);

}  // namespace
}  // namespace graphkiln::cpu::GRAPHKILN_ISA

#endif
