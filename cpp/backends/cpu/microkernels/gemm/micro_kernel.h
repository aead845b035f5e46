#pragma once

#include "backends/cpu/microkernels/isa.h"
#include "backends/cpu/microkernels/post_ops.h"

// The table of GEMM micro-kernels. The right operand is packed into panels of columns. The left is
// read in place: each of its rows comes in pieces that lie anywhere, as the taps of a convolution
// do.
namespace graphkiln::cpu {

// The types of the left operand and of the packed right one.
enum class Operands : uint8_t {
  F32xF32,
  F32xBF16,
  F32xF16,
  F32xQ4,  // codes with a scale and a zero point for each block of a column
  F32xQ8,
  U8xI8,
  I8xQ4,  // rows of `ByteBlock`s, times the panels of F32xQ4
  I8xQ8,
  F32xCodebook,  // symmetric codes of four bits, each of which picks one of 16 floats
  Rounded16,     // float32 on both sides, which the entry rounds to this many bits as it sees fit
  Rounded8,
  PairedF32,  // as the first three, with balanced panels and packed rows; see paired.cpp
  PairedBF16,
  PairedF16,
};

constexpr int kByteBlock = 32;  // the length of a `ByteBlock`
// For paired products: the deepest slice, a packed row of one, and what `balance` notes of one.
constexpr int64_t kPairedDepth = 512, kPackedRowFloats = kPairedDepth + 16, kBalanceFloats = 128;

struct MicroKernel;

// A packed right operand.
struct Panels {
  int64_t depth, columns;
  int64_t taps = 1;            // the pieces of a row, which between them span the depth
  int64_t block = 0;           // of the depth, for codes
  bool has_zeros = false;      // zero points: of bytes, other than zero; of codes, other than whole
  bool symmetric = false;      // codes: every zero is the middle of their range, and is not stored
  bool narrow_scales = false;  // codes: the scales are stored as float16
  const float* codebook = nullptr;
  int64_t stride = 0;  // if it is not packed, but row-major floats with rows of whole vectors
  const MicroKernel* kernel = nullptr;
  int64_t steps = 0;  // the depth as the kernel walks it: in words, if its rows are rounded
  int64_t panel_bytes = 0, bytes = 0;  // of a full panel, and of all
  int64_t slices = 0;  // of each panel, if they are balanced: their notes follow the last panel
  const char* data = nullptr;

  [[gnu::always_inline]] bool is_paired() const { return slices > 0; }
  // The `index`-th of several that were packed together at `start`.
  Panels nth(const void* start, int64_t index = 0) const;
};

// What one panel is packed from. Strides are in elements.
struct PanelSource {
  const void* data;
  int64_t depth_stride, column_stride;
  int64_t taps = 1;  // floats: the depth is (channel, tap) here, and (tap, channel) when packed
  int64_t bits = 8;  // of a code
  bool is_unsigned = false;
  const float *scales = nullptr, *zeros = nullptr;  // by column and block
};

// What to bring into the cache meanwhile. Tiles take two streams in turn, if there are two.
struct Prefetch {
  struct Stream {
    const char* at = nullptr;
    int64_t step = 0;  // bytes per step of the kernel's inner loop
  } now, other;
};

// Any number of rows times a slice of one panel. `c` and `post_ops` are at column zero.
struct Tiles {
  const void* const* a;  // piece t of row r is a[t * rows + r], from element `a_offset` on
  int64_t rows, a_offset;
  int64_t taps, depth;  // the number of pieces in the slice, and the length of each
  const Panels* panels;
  const char* b;
  int64_t b_stride;  // for floats
  int64_t column, columns;
  void* c;
  int64_t c_stride;
  PostOps post_ops;
  const int32_t* row_sums;        // from `sum_rows`
  const float *packed, *balance;  // from `pack_rows` and `balance`
  Prefetch* prefetch;
};

// Full panels that lie `apart` panels from one another. Memory delivers several streams faster than
// one.
struct Streams {
  static constexpr int kMost = 4;
  int64_t count = 1, apart = 0;
};

struct MicroKernel {
  const char* name;
  Operands operands;
  int priority = 0;  // of those that can run, the highest is chosen
  Isa isa;
  bool (*has_features)() = nullptr;  // beyond the instruction set

  int64_t rows, columns, lanes;  // the register tile; a narrow panel is padded to whole vectors
  int64_t weight_bits;
  int64_t depth_step = 1;  // what one step of the inner loop takes
  int64_t speed = 16;      // multiply-adds in the time of one element-wise operation
  // Whether it adds to float32 results, so that the depth can be cut into slices.
  bool accumulates = false;
  int64_t slice_step = 8;  // slices start at multiples of this

  int64_t (*panel_bytes)(const Panels&, int64_t columns);
  void (*pack)(const Panels&, const PanelSource&, int64_t columns, char* to);
  // If it takes rounded rows: the size of a piece of so many floats, and how to make dense ones.
  int64_t (*row_bytes)(int64_t count) = nullptr;
  void (*round_rows)(const float* x, int64_t stride, int64_t rows, int64_t count,
                     char* to) = nullptr;
  // If it is paired: how to scale a slice of a packed panel, and how to copy the rows for it.
  void (*balance)(char* slice, int64_t depth, int64_t columns, float* notes) = nullptr;
  void (*pack_rows)(const Tiles&, float* to) = nullptr;
  void (*multiply)(const Tiles&);
  // The same, to the bit, for one row in one piece and the same slice of several panels.
  void (*multiply_row)(const Tiles&, Streams) = nullptr;
  // Writes `count` rows of a panel from `first` on as floats, `columns` of this entry apart.
  void (*widen)(const Panels&, const char* panel, int64_t columns, int64_t first, int64_t count,
                float* to) = nullptr;
  void (*unpack_column)(const Panels&, int64_t column, float* to) = nullptr;
  // With more rows than this, widening a slice for the float32 kernel is the faster way.
  int64_t most_direct_rows = INT64_MAX;
  // What the zero points of the right operand are multiplied by, for each of the rows.
  void (*sum_rows)(const Panels&, const void* const* a, int64_t rows, int32_t* to) = nullptr;
};

// A static one adds an entry to the table. It is constructed on any processor, so the entry must be
// a constant.
struct MicroKernelEntry {
  explicit MicroKernelEntry(const MicroKernel& kernel);
};

}  // namespace graphkiln::cpu
