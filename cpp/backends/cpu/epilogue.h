#pragma once

#include "backends/cpu/formula.h"
#include "backends/cpu/simd/finish.h"
#include "runtime/binder.h"

namespace graphkiln::cpu {

// A fused node's formula, applied to its head's result as that is produced. The result is seen as a
// row-major matrix.
class Epilogue {
 public:
  // Appends the bias, if any, and the formula's operands to the launch's reads, and makes the
  // result, of this shape and axis order, its first write. If `spaced`, the kernel stores its
  // rows by `stride`, and so can write straight into a Concat.
  Epilogue(Binder& binder, Launch& launch, const Shape& shape, const Ints& order, int64_t columns,
           const View& bias = {}, bool spaced = false);

  // Emits the launch. Operands that do not line up with the matrix get a step of their own.
  void emit(Binder& binder, Launch launch) const;

  int64_t stride() const { return stride_; }
  float* result(const Frame& frame) const { return frame.at(result_); }
  // What the kernel itself does, for the rectangle that starts here.
  Finish finish(const Frame& frame, int64_t row, int64_t column) const;
  // The rest of the formula, on a rectangle that the kernel has just stored.
  void complete(const Frame& frame, int64_t row, int64_t column, int64_t rows,
                int64_t columns) const {
    if (!rest_.empty()) evaluate(frame, row, column, rows, columns);
  }

 private:
  struct Operand {
    int index = -1;  // in the frame
    int64_t row_stride = 0;
    bool repeats = false;
  };

  size_t take_register_terms(Binder& binder, const Formula& formula,
                             const std::vector<Operand>& inputs);
  void evaluate(const Frame& frame, int64_t row, int64_t column, int64_t rows,
                int64_t columns) const;

  int64_t columns_, stride_;
  int result_ = -1;
  bool deferred_ = false;
  Operand bias_, addend_;
  float low_ = -INFINITY, high_ = INFINITY;
  Evaluator rest_;
  std::vector<Operand> operands_;
};

}  // namespace graphkiln::cpu
