#pragma once

#include <bitset>

#include "backends/cpu/gemm/epilogue.h"
#include "backends/cpu/gemm/packing.h"

// The GEMM driver: it cuts a product into blocks for the threads and slices for the caches, and
// hands those to whichever micro-kernel the right operand is packed for.
namespace graphkiln::cpu {

// Some rows and columns of a product. `c` and `post_ops` are at the first row and at column zero.
struct Block {
  static constexpr int64_t kMostKept = 64;
  using Slices = std::bitset<kMostKept>;

  const void* const* a;  // piece t of row r is a[t * rows + r]
  int64_t rows;
  Panels b;
  int64_t first_column = 0, last_column = b.columns;
  void* c;
  int64_t c_stride;
  PostOps post_ops;
  const void* next = nullptr;  // the packed weights that this thread will want afterwards
  Prefetch next_rows;          // what to fetch instead, if the weights stay in cache
  float* widened = nullptr;    // room for a slice of `b` in float32, if it is to be widened
  // Room for a slice of packed rows, if the kernel takes those. With `kept` there is room for all
  // slices, and that says which are there from an earlier block of the same rows.
  float* packed = nullptr;
  Slices* kept = nullptr;
  int64_t streams = Streams::kMost;  // how many panels a single row reads at once
};

// How many floats `Block::widened` needs.
int64_t widened_floats(const Panels& b);

// Computes a block on the calling thread.
void multiply(const Block& block);
// The same for rows of floats that are `a_stride` apart. `block.a` is ignored.
void multiply(const float* a, int64_t a_stride, Block block);

// The left operand.
struct GemmRows {
  View x, padding;
  // Fills a table with the addresses of the pieces of `count` rows from `first`.
  std::function<void(const char* x, const void* padding, int64_t group, int64_t first,
                     int64_t count, const void** table)>
      locate;
};
// Those of a tensor whose last axis is contiguous. `rows` is the layout of its other axes.
GemmRows matrix_rows(const View& x, Layout rows);
GemmRows matrix_rows(const View& x);

// Products of equal size, whose results fill one row-major matrix.
struct Gemm {
  std::string_view name;
  GemmRows a;
  std::vector<GemmRows> more;  // if each piece of a row has a source of its own: all but the first
  View b;
  Panels panels;
  Layout batches;      // lie one below the other; each is the number of its packed matrix
  int64_t groups = 1;  // lie side by side, with one matrix each
  Epilogue::Result result;

  void emit(Binder& binder) &&;
};

}  // namespace graphkiln::cpu
