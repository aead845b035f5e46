#pragma once

#include "backends/cpu/simd/integer.h"
#include "base/function_ref.h"
#include "base/tensor.h"
#include "base/work.h"

// Products of unsigned bytes with constant weights, with exact 32-bit sums.
namespace graphkiln::cpu {

struct IntegerWeights {
  // The rows of `table`, each with a number per column and some padding.
  enum Row : uint8_t { kOffsets, kColumnSums, kZeros, kRows };

  Tensor panels, table;
  Tensor reaches;  // by group, panel, tap and word, as in `IntegerTile`
  bool centred;    // all zero points are zero
  bool depthwise;  // each column reads only its own byte of a piece
};

// Packs 8-bit weights of shape (groups, columns, taps, piece), with one zero point or one for each
// column. Depthwise weights are one group, with pieces of one.
IntegerWeights pack_integer_weights(const Tensor& weights, const Ints& zeros, bool depthwise);

// Products of equal size that lie side by side, shared out among threads.
class IntegerProduct {
 public:
  // Each row comes in `taps` pieces of `piece` bytes, which are read in whole words.
  IntegerProduct(IntegerWeights weights, int64_t rows, int64_t columns, int64_t piece);

  // Fills a table with the addresses of the pieces of `count` rows from `first`.
  using Locate =
      FunctionRef<void(int64_t group, int64_t first, int64_t count, const uint8_t** table)>;
  // Takes the sums that start at this row and column of the whole result.
  using Store = FunctionRef<void(const Sums&, int64_t row, int64_t column)>;

  size_t workspace() const;
  int64_t operations() const { return work_of({2, groups_, rows_, columns_, taps_, piece_}); }
  // `scratch(thread)` is that thread's workspace.
  void run(int32_t zero, FunctionRef<const uint8_t**(int)> scratch, Locate locate,
           Store store) const;

 private:
  struct Share;
  void run_share(const Share& share, const uint8_t* const* table, int32_t zero, Store store) const;

  IntegerWeights weights_;
  int64_t groups_, rows_, columns_, taps_, words_, piece_;
  Tensor ones_;  // a panel that sums the rows, if the weights' zero points need that
  Tensor reaches_of_ones_;
};

}  // namespace graphkiln::cpu
