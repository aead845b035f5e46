#pragma once

#include "backends/cpu/simd/finish.h"
#include "backends/cpu/simd/isa.h"

namespace graphkiln::cpu {

constexpr int kTileRows = 6;

// The part of a product whose sums fit in registers. The left operand is not packed: each of its
// rows comes in `taps` pieces that lie anywhere, which is how a convolution reads its input.
struct Tile {
  const float* const* a;  // piece t of row r is a[t * a_stride + r] + a_offset
  int64_t a_stride, a_offset;
  int64_t taps, depth;  // the number of pieces, and the length of each
  const void* b;        // rows of whole vectors
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t rows, columns;
  Finish finish;
  const char* prefetch;   // what to bring into the cache meanwhile
  int64_t prefetch_step;  // bytes per row of b
};

// A strided matrix of at most one panel's columns, to be packed into rows of whole vectors.
struct Packing {
  const float* from;
  int64_t depth_stride, column_stride;
  int64_t depth, columns;
  int64_t taps;  // the depth is (channel, tap) in the source, and (tap, channel) when packed
  void* to;
};

struct MatrixRoutines {
  int64_t lanes, panel_columns;
  // For packed float32 and packed bfloat16.
  void (*multiply[2])(const Tile&);
  void (*pack[2])(const Packing&);
  // From bfloat16, in whole vectors.
  void (*widen)(const uint16_t* from, float* to, int64_t count);
  // out[i] = x . rows[i], for rows that are contiguous along the depth.
  void (*dot_rows)(const float* x, const float* rows, int64_t row_stride, int64_t count,
                   int64_t depth, float* out);

  template <Isa>
  static MatrixRoutines built_for();
};

}  // namespace graphkiln::cpu
