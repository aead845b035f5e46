#pragma once

#include <cmath>
#include <cstdint>

namespace graphkiln::cpu {

// What a kernel does to its sums while they are still in registers, in this order.
struct Finish {
  const float* bias = nullptr;    // one per column
  const float* addend = nullptr;  // one per element; it may be the output itself
  int64_t addend_stride = 0;
  float low = -INFINITY, high = INFINITY;
};

}  // namespace graphkiln::cpu
