#pragma once

#include <vector>

#include "base/tensor/tensor.h"

namespace graphkiln {

// Stands for an index beyond an axis, where a fill value takes the place of an element.
constexpr int64_t kOutside = -1;

// Where each output along one axis comes from, as stretches of consecutive inputs.
class AxisIndices {
 public:
  struct Piece {
    int64_t start, count;
  };

  static AxisIndices all(int64_t size);

  void append(int64_t start, int64_t count = 1);
  const std::vector<Piece>& pieces() const { return pieces_; }
  bool is_all(int64_t size) const;
  // One index for each output.
  Ints indices() const;

 private:
  std::vector<Piece> pieces_;
};

// AxisIndices along every axis at once. The one element of `fill` stands wherever an axis is
// `kOutside`.
void take_per_axis(const Tensor& data, const std::vector<AxisIndices>& picks, const Tensor& fill,
                   const Tensor& result);

}  // namespace graphkiln
