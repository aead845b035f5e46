#pragma once

#include "backends/cpu/microkernels/isa.h"

namespace graphkiln::cpu {

// Flipping this bit turns a signed byte into an unsigned one that is larger by as much, and back.
constexpr int kSignBit = 128;

struct Range {
  float least = 0, most = 0;
};

// Routines on `count` contiguous elements. Bytes in memory are unsigned with `flip` xor-ed in.
struct QuantizeRoutines {
  // Includes zero. `most` is NaN if any element is.
  Range (*range)(const float* x, int64_t count);
  void (*quantize)(const float* x, float scale, int zero, int flip, uint8_t* y, int64_t count);
  void (*dequantize)(const uint8_t* x, float scale, int zero, int flip, float* y, int64_t count);
  // Flips each sign bit.
  void (*flip)(const uint8_t* x, uint8_t* y, int64_t count);

  template <Isa>
  static QuantizeRoutines built_for();
};

}  // namespace graphkiln::cpu
