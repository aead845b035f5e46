// The inner loops of a few portable kernels, which a backend may replace by wider vector code.

#pragma once

#include <cstdint>

namespace graphkiln {

class Call;

// A small matrix product that is added to `sums`. Elements of the left operand lie at
// `left[row * row_step + k * depth_step]`, and the others' rows are their pitch apart.
template <class T>
struct SmallProduct {
  using Routine = void (*)(const SmallProduct&);

  const T* left;
  int64_t row_step, depth_step;
  const T* right;
  int64_t right_pitch;
  T* sums;
  int64_t pitch, rows, depth, width;
};

struct VectorRoutines {
  // `y` may be `x`.
  using Map = void (*)(const double* x, double* y, int64_t count);
  // Takes each `x` into its total, and stores that in `y` too.
  using Accumulate = void (*)(const float* x, double* totals, float* y, int64_t count);

  SmallProduct<float>::Routine multiply_floats;
  SmallProduct<double>::Routine multiply_doubles;
  SmallProduct<double>::Routine add_squared_gaps;  // (a - b)^2 in place of a * b
  Map exp, tanh, sqrt;
  Accumulate running_sums, running_products;

  template <class T>
  typename SmallProduct<T>::Routine multiply() const {
    if constexpr (sizeof(T) == sizeof(float)) {
      return multiply_floats;
    } else {
      return multiply_doubles;
    }
  }
};

extern const VectorRoutines kPortableRoutines;

// The kernels that take them. Their operands must be `widened` already.
void matmul(Call& call, const VectorRoutines& routines);
void conv(Call& call, const VectorRoutines& routines);
void deform_conv(Call& call, const VectorRoutines& routines);
void cum_sum(Call& call, const VectorRoutines& routines);
void cum_prod(Call& call, const VectorRoutines& routines);
// Linear models and support vector machines.
void predict_linear(Call& call, const VectorRoutines& routines);

// One of them as an operator's kernel.
template <void (*Kernel)(Call&, const VectorRoutines&)>
void portably(Call& call) {
  Kernel(call, kPortableRoutines);
}

}  // namespace graphkiln
