#pragma once

#include "backends/cpu/microkernels/isa.h"

namespace graphkiln::cpu {

// Flipping this bit turns a signed byte into an unsigned one that is larger by as much, and back.
constexpr int kSignBit = 128;

struct Range {
  float least = 0, most = 0;
};

// A byte stands for ((byte ^ flip) - zero) * scale.
struct ByteScale {
  float scale = 1;
  int zero = 0, flip = 0;
};

// Converts `count` contiguous elements from index `first` on. Only those of bytes read the scale.
using Conversion = void (*)(const void* from, void* to, int64_t first, int64_t count, ByteScale);

struct ConversionRoutines {
  // To float32 and back.
  struct Pair {
    Conversion widen, narrow;
  } float16, bfloat16, bytes;
  Conversion flip;  // of each byte's sign bit
  // Includes zero. `most` is NaN if any element is.
  Range (*range)(const float* x, int64_t count);
};

}  // namespace graphkiln::cpu
