#pragma once

#include "backends/cpu/microkernels/isa.h"

// Rows of floats quantized to 8 bits in blocks, as the left operand of a product.
namespace graphkiln::cpu {

// Each half has a scale of its own, so that an outlier coarsens fewer neighbours.
struct ByteBlock {
  static constexpr int64_t kSize = 32, kHalf = kSize / 2;

  // NOLINTBEGIN(modernize-avoid-c-arrays): vector code calls no function of std::array
  int8_t codes[kSize];  // from -127 to 127
  float scales[2];
  // NOLINTEND(modernize-avoid-c-arrays)
  float sum;  // of what the codes stand for; NaN unless all the floats were finite
};

struct ByteBlockRoutines {
  // Fills the last block up with zeros.
  void (*quantize)(const float* row, int64_t count, ByteBlock* to);
};

}  // namespace graphkiln::cpu
