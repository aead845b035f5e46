#pragma once

#include <span>

#include "backends/cpu/microkernels/isa.h"

namespace graphkiln::cpu {

// An operand over a rectangle of elements. Along a row it is contiguous, or one repeated number.
struct Strip {
  const float* data;
  int64_t row_stride;
  bool repeats;
};

// The instructions of element-wise programs. An opcode is an index into `all`.
struct ElementRoutines {
  using Apply = void (*)(const Strip* operands, float* out, int64_t out_stride, int64_t rows,
                         int64_t columns);
  struct Routine {
    const char* name;  // that of the ONNX operator, if there is one
    Apply apply;
    int arity;
  };
  std::span<const Routine> all;
};

}  // namespace graphkiln::cpu
