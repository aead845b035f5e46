#pragma once

#include <optional>

#include "backends/cpu/elementwise/program.h"
#include "backends/cpu/microkernels/post_ops.h"
#include "runtime/bind/binder.h"

namespace graphkiln::cpu {

// All that happens to an anchor's sums as they are produced: the post-ops that its kernel applies
// in registers, and then the rest of the node's program. The result is seen as a row-major matrix.
class Epilogue {
 public:
  struct Result {
    Shape shape;
    Ints order;  // of its axes in memory
    int64_t columns;
    bool spaced = false;  // the kernel stores its rows by `stride`, and so can write into a Concat
    View bias;
    // For integer sums, as in `PostOps`.
    View a_zero, offsets, scales, residual;
    std::optional<Requantization> requantization;
  };

  // Appends its operands to the launch's reads, and makes the result its first write.
  Epilogue(Binder& binder, Launch& launch, const Result& result);

  // Emits the launch. Operands that do not line up with the matrix get a step of their own.
  void emit(Binder& binder, Launch launch) const;

  int64_t stride() const { return stride_; }
  void* result(const Frame& frame, int64_t row = 0, int64_t column = 0) const {
    return frame.at<char>(result_) + (row * stride_ + column) * element_bytes_;
  }
  // For the rectangle that starts here.
  PostOps post_ops(const Frame& frame, int64_t row, int64_t column) const;
  // The rest of the program, on a rectangle that the kernel has just stored.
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

  size_t take_post_ops(Binder& binder, const Instructions& program,
                       const std::vector<Operand>& inputs);
  void evaluate(const Frame& frame, int64_t row, int64_t column, int64_t rows,
                int64_t columns) const;

  int64_t columns_, stride_, element_bytes_;
  int result_ = -1;
  bool deferred_ = false;
  Operand a_zero_, offsets_, scales_, bias_, addend_, residual_;
  float low_ = -INFINITY, high_ = INFINITY;
  std::optional<Requantization> requantization_;
  Evaluator rest_;
  std::vector<Operand> operands_;
};

}  // namespace graphkiln::cpu
