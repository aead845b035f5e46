#pragma once

#include "backends/cpu/microkernels/isa.h"

// Rows of floats quantized to 8 bits in blocks, as the left operand of a product.
namespace graphkiln::cpu {

// Each code stands for `code * scale`, and none is -128. The scale is NaN unless all were finite.
struct ByteBlock {
  static constexpr int64_t kSize = 32;

  int8_t codes[kSize];  // NOLINT(modernize-avoid-c-arrays): std::array's functions are shared
  float scale;
  float sum;  // of the codes, which the zero points of weights are multiplied by
};

struct ByteBlockRoutines {
  // Fills the last block up with zeros.
  void (*quantize)(const float* row, int64_t count, ByteBlock* to);
};

}  // namespace graphkiln::cpu
