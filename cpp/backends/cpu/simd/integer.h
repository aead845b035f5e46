#pragma once

#include "backends/cpu/simd/finish.h"
#include "backends/cpu/simd/levels.h"

namespace graphkiln::cpu {

// Sums run along words of this many bytes.
constexpr int64_t kWordBytes = 4;
// Sums lie in rows of this length, which is enough for any instruction set's panel.
constexpr int64_t kSumStride = 64;
// Two weights whose sum is within this cannot saturate a 16-bit sum of their products.
constexpr int kLargestPair = 128;
// How far a word's products can be summed in 16 bits, in all columns of a panel.
enum Reach : uint8_t { kWithNextWord, kInPairs, kNotAtAll };

// Rows of unsigned bytes times one panel of signed bytes. As in a `Tile`, rows come in pieces.
struct IntegerTile {
  const uint8_t* const* a;  // piece t of row r is a[t * a_stride + r]
  int64_t a_stride;
  int64_t taps, words;     // the number of pieces, and the length of each
  const int8_t* b;         // for each word of a row, one word per column
  const uint8_t* reaches;  // for each word of a row
  int64_t rows, vectors;
  int32_t* sums;          // with room for an even number of rows
  const char* prefetch;   // what to bring into the cache meanwhile
  int64_t prefetch_step;  // bytes per word and `kTileRows` rows
};

// A rectangle of sums, and what the zero points of their operands add to them. The arrays by column
// are padded to whole vectors.
struct Sums {
  const int32_t* data;
  int64_t rows, columns;
  const int32_t *offsets, *column_sums, *weight_zeros;
  const int32_t* row_sums;  // `kSumStride` apart; null if all of `weight_zeros` are zero
  int32_t zero;             // of the left operand
};

// Levels to add to a product's own: the sum has own * own_factor + other * factor + offset steps.
struct Residual {
  const uint8_t* other = nullptr;  // laid out like the result
  float own_factor = 0, factor = 0, offset = 0;
  Levels levels;
};

struct IntegerRoutines {
  int64_t lanes, panel_columns;
  int32_t shift;  // `multiply` takes this off each byte of its rows
  void (*multiply)(const IntegerTile&);
  // The depthwise product: column c takes byte `first + c` of each piece, unshifted, for `count`
  // columns. Each word of the panel is one weight.
  void (*multiply_channels)(const IntegerTile&, int64_t first, int64_t count);
  // Each stores a rectangle whose rows are `stride` apart.
  void (*store_sums)(const Sums&, int32_t* y, int64_t stride);
  void (*store_reals)(const Sums&, const float* scales, const Finish&, float* y, int64_t stride);
  void (*store_levels)(const Sums&, const float* scales, const float* bias, const Levels&,
                       const Residual&, uint8_t* y, int64_t stride);

  template <Isa>
  static IntegerRoutines built_for();
};

}  // namespace graphkiln::cpu
