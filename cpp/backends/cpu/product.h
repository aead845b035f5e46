#pragma once

#include "backends/cpu/epilogue.h"
#include "backends/cpu/simd/matrix.h"
#include "base/function_ref.h"
#include "base/work.h"

// Matrix products: the right operand is packed into panels of columns, and the left is read in
// place through a table of row addresses.
namespace graphkiln::cpu {

// The right operand of a product.
struct Panels {
  const void* data;
  int64_t depth, columns;
  bool half = false;   // bfloat16
  int64_t stride = 0;  // if it is not packed, but row-major with rows of whole vectors

  // The elements that one packed matrix takes.
  static int64_t count(int64_t depth, int64_t columns);
  // The `index`-th of several that were packed together.
  Panels nth(int64_t index) const;
};

Shape packed_shape(const Layout& layout);
// Packs matrices that lie in the last two axes of `layout`. `taps` is as in `Packing`.
void pack(const float* from, const Layout& layout, int64_t taps, bool half, void* to);
// The same for weights, at load. They become bfloat16 if that changes none of them.
Tensor pack_weights(const Tensor& weights, const Layout& layout, int64_t taps = 1);
// The same as a step, for operands that are not constant.
View pack_in_run(Binder& binder, const View& matrices, int64_t taps = 1);
void unpack_column(const Panels& panels, int64_t column, float* to);

// Some rows and columns of a product. `c` and `finish` are at the first row and at column zero.
struct Block {
  const float* const* a;  // piece t of row r is a[t * rows + r]
  int64_t rows, taps;
  Panels b;
  int64_t first_column, last_column;
  float* c;
  int64_t c_stride;
  Finish finish;
  const void* next = nullptr;  // the packed weights that this thread will want afterwards
  // With weights that stay in cache, it fetches its next input and output rows instead.
  struct Stream {
    const void* start = nullptr;
    int64_t step = 0;  // bytes per row of the weights
  } streams[2] = {};
};

// Computes a block on the calling thread.
void multiply(const Block& block);
// The same for a left operand whose rows are `a_stride` apart. `block.a` is ignored.
void multiply(const float* a, int64_t a_stride, Block block);

// Products of equal size, shared out among threads, whose results fill the epilogue's matrix.
struct Product {
  int64_t batches = 1;                     // lie one below the other
  int64_t groups = 1;                      // lie side by side
  int64_t rows, taps = 1, depth, columns;  // of each; `depth` spans all taps
  int64_t tuned_block_rows = 0;            // from the attribute "block_rows", if it is positive

  // Fills a table with the addresses of `count` rows from `first`, and returns the right operand.
  using Locate = FunctionRef<Panels(int64_t batch, int64_t group, int64_t first, int64_t count,
                                    const float** table)>;

  size_t workspace() const;
  int64_t flops() const { return work_of({2, batches, groups, rows, depth, columns}); }
  void run(const Frame& frame, const Epilogue& epilogue, Locate locate) const;
};

}  // namespace graphkiln::cpu
