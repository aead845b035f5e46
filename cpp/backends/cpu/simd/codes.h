#pragma once

#include "backends/cpu/simd/finish.h"
#include "backends/cpu/simd/isa.h"

namespace graphkiln::cpu {

// One panel of weights that stand for (code - zero) * scale, with a scale and a zero for each block
// of a column. Blocks follow one another. Each holds a row of float scales, a row of zeros, and
// then rows of 32-bit words, each word with consecutive signed codes of one column.
struct CodePanel {
  const char* data;
  int64_t depth, block;  // both in whole words
  int64_t block_bytes;
  bool real_zeros;  // floats; otherwise bytes, larger by `kSignBit`
};

struct CodeRoutines {
  // For codes of four bits and of eight.
  // The first `columns` products of the row `x` with the panel.
  void (*multiply[2])(const CodePanel&, const float* x, const Finish&, float* y, int64_t columns);
  // Writes `count` rows of the panel from `first` on as floats.
  void (*widen[2])(const CodePanel&, int64_t first, int64_t count, float* to);

  template <Isa>
  static CodeRoutines built_for();
};

}  // namespace graphkiln::cpu
