#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "base/system/cancellation.h"
#include "base/tensor/shape.h"
#include "ops/support/vector_routines.h"

namespace graphkiln {

template <class T>
inline constexpr int64_t kPanelLanes = 32 / sizeof(T);

template <int Rows, class T, class Term>
void add_rows(const SmallProduct<T>& p, int64_t first, Term term) {
  constexpr int64_t kLanes = kPanelLanes<T>;
  for (int64_t column = 0; column < p.width; column += kLanes) {
    std::array<std::array<T, kLanes>, Rows> block{};
    for (int64_t k = 0; k < p.depth; ++k) {
      const T* right = p.right + k * p.right_pitch + column;
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        const T factor = p.left[(first + r) * p.row_step + k * p.depth_step];
#pragma GCC unroll 8
        for (int c = 0; c < kLanes; ++c) block[r][c] += term(factor, right[c]);
      }
    }
    const int64_t count = std::min(kLanes, p.width - column);
    for (int r = 0; r < Rows; ++r) {
      for (int c = 0; c < count; ++c) p.sums[(first + r) * p.pitch + column + c] += block[r][c];
    }
  }
}

// The portable routine. It reads the padding of a `Panel`.
template <class T, class Term = std::multiplies<T>>
void add_terms(const SmallProduct<T>& product) {
  int64_t row = 0;
  for (; row + 4 <= product.rows; row += 4) add_rows<4>(product, row, Term());
  for (; row < product.rows; ++row) add_rows<1>(product, row, Term());
}

// The right operand of a small matrix product, with rows padded to whole registers.
template <class T>
class Panel {
 public:
  // Starts as zeros.
  Panel(int64_t depth, int64_t width)
      : depth_(depth),
        width_(width),
        pitch_(round_up(width, kPanelLanes<T>)),
        values_(cancellable_vector<T>(depth * pitch_)) {}

  T* row(int64_t index) { return values_.data() + index * pitch_; }

  // Elements of the left operand lie at `data[row * row_step + k * depth_step]`.
  struct Left {
    const T* data;
    int64_t row_step, depth_step;
  };

  // Adds `left` times this panel to `rows` rows of `sums`, which lie `pitch` apart.
  void multiply_add(Left left, int64_t rows, T* sums, int64_t pitch,
                    typename SmallProduct<T>::Routine routine = add_terms<T>) const {
    constexpr int64_t kRowsAtOnce = 8;
    for (int64_t r = 0; r < rows; r += kRowsAtOnce) {
      check_cancelled_before(depth_ * width_ / 16);
      routine({left.data + r * left.row_step, left.row_step, left.depth_step, values_.data(),
               pitch_, sums + r * pitch, pitch, std::min(kRowsAtOnce, rows - r), depth_, width_});
    }
  }

 private:
  int64_t depth_, width_, pitch_;
  std::vector<T> values_;
};

}  // namespace graphkiln
