#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "base/system/cancellation.h"
#include "base/tensor/shape.h"

namespace graphkiln {

// The right operand of a small matrix product, with rows padded to whole registers.
template <class T>
class Panel {
 public:
  // Starts as zeros.
  Panel(int64_t depth, int64_t width)
      : depth_(depth),
        width_(width),
        pitch_(round_up(width, kLanes)),
        values_(cancellable_vector<T>(depth * pitch_)) {}

  T* row(int64_t index) { return values_.data() + index * pitch_; }

  // Elements of the left operand lie at `data[row * row_step + k * depth_step]`.
  struct Left {
    const T* data;
    int64_t row_step, depth_step;
  };

  // Adds `left` times this panel to `rows` rows of `sums`, which lie `pitch` apart.
  void multiply_add(Left left, int64_t rows, T* sums, int64_t pitch) const {
    for (int64_t r = 0; r < rows;) {
      check_cancelled_before(depth_ * width_ / 16);
      const Left part{left.data + r * left.row_step, left.row_step, left.depth_step};
      r += rows - r >= 4 ? add_rows<4>(part, sums + r * pitch, pitch)
                         : add_rows<1>(part, sums + r * pitch, pitch);
    }
  }

 private:
  static constexpr int64_t kLanes = 32 / sizeof(T);

  template <int Rows>
  int add_rows(Left left, T* sums, int64_t pitch) const {
    for (int64_t column = 0; column < width_; column += kLanes) {
      std::array<std::array<T, kLanes>, Rows> block{};
      for (int64_t k = 0; k < depth_; ++k) {
        const T* right = values_.data() + k * pitch_ + column;
#pragma GCC unroll 4
        for (int r = 0; r < Rows; ++r) {
          const T factor = left.data[r * left.row_step + k * left.depth_step];
#pragma GCC unroll 8
          for (int c = 0; c < kLanes; ++c) block[r][c] += factor * right[c];
        }
      }
      const int64_t count = std::min(kLanes, width_ - column);
      for (int r = 0; r < Rows; ++r) {
        for (int c = 0; c < count; ++c) sums[r * pitch + column + c] += block[r][c];
      }
    }
    return Rows;
  }

  int64_t depth_, width_, pitch_;
  std::vector<T> values_;
};

}  // namespace graphkiln
