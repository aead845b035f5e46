#pragma once

#include "backends/cpu/microkernels/isa.h"

namespace graphkiln::cpu {

enum class Fold : uint8_t { Sum, Max, Min };

// Rows whose two halves pair off. `second` is zero if one half stands for both.
struct RotaryPairs {
  float* data;
  int64_t second, row_stride;
};

// Routines on one contiguous row of `count` elements. `y` may be `x`.
struct RowRoutines {
  // y = e^(x - max x). Returns the sum of y.
  float (*exponentiate)(const float* x, float* y, int64_t count);
  void (*log_softmax)(const float* x, float* y, int64_t count);
  void (*scale)(const float* x, float factor, float* y, int64_t count);
  // Layer normalization, or without `centre` RMS normalization. The bias may be null.
  void (*normalize)(const float* x, const float* scale, const float* bias, float epsilon,
                    bool centre, float* y, int64_t count);
  // Divides by the Euclidean norm, clipped to these bounds.
  void (*divide_by_norm)(const float* x, float floor, float ceiling, float* y, int64_t count);
  // Folds `count` rows of `columns` elements, `stride` apart, into one, and divides it.
  void (*fold)(Fold, const float* x, int64_t count, int64_t stride, int64_t columns, float divisor,
               float* y);
  // Of each column of such rows, the mean and the sum of squared deviations from it.
  void (*moments)(const float* x, int64_t count, int64_t stride, int64_t columns, float* means,
                  float* squares);
  // Turns each point (first half, second half) of some rows by its angle.
  void (*rotate)(RotaryPairs x, RotaryPairs cos, RotaryPairs sin, RotaryPairs y, int64_t rows,
                 int64_t pairs);
};

}  // namespace graphkiln::cpu
