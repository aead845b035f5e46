#pragma once

#include "backends/cpu/microkernels/isa.h"

namespace graphkiln::cpu {

enum class Opcode : uint8_t {
  Add,
  Sub,
  Mul,
  Div,
  Min,
  Max,
  PRelu,
  MulAdd,
  Clip,
  Neg,
  Abs,
  Sqrt,
  Exp,
  Erf,
  Tanh,
  Sigmoid,
  Gelu,
  TanhGelu,
  HardSwish,
  Log,
  Sin,
  Cos,
  Softplus,
  RoundToFloat16,
  RoundToBFloat16,
};

// An operand over a rectangle of elements. Along a row it is contiguous, or one repeated number.
struct Strip {
  const float* data;
  int64_t row_stride;
  bool repeats;
};

struct ElementRoutines {
  using Apply = void (*)(const Strip* operands, float* out, int64_t out_stride, int64_t rows,
                         int64_t columns);
  Apply (*find)(Opcode);
  int (*arity)(Opcode);  // zero for a number that is no opcode

  template <Isa>
  static ElementRoutines built_for();
};

}  // namespace graphkiln::cpu
