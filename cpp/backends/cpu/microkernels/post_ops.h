#pragma once

#include <cmath>
#include <cstdint>

namespace graphkiln::cpu {

// How a number of steps becomes an unsigned byte: it is clamped, rounded, and added to `zero`.
struct Quantization {
  int32_t zero = 0;
  float low = static_cast<float>(-zero), high = static_cast<float>(255 - zero);
};

// How a product becomes bytes. With a residual, the sum of the two has
// own * own_factor + residual * factor + offset steps.
struct Requantization {
  Quantization own, sum;
  float own_factor = 0, factor = 0, offset = 0;
};

// What a kernel does to its sums before it stores them, in this order. Each pointer may be null.
struct PostOps {
  // For integer sums. Without scales they stay int32.
  int32_t a_zero = 0;
  const int32_t* offsets = nullptr;  // one per column
  const float* scales = nullptr;     // one per column

  const float* bias = nullptr;    // one per column
  const float* addend = nullptr;  // one per element; it may be the output itself
  int64_t addend_stride = 0;
  float low = -INFINITY, high = INFINITY;

  // For a result in bytes, in place of the addend and the bounds.
  const Requantization* requantization = nullptr;
  const uint8_t* residual = nullptr;  // laid out as the addend would be
};

}  // namespace graphkiln::cpu
