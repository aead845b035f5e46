#pragma once

#include <array>

#include "base/tensor/dtype.h"
#include "base/tensor/shape.h"

namespace graphkiln {

// Copies `count` consecutive elements of any type.
void copy_elements(DType dtype, const void* from, void* to, int64_t count);

// Sets `count` consecutive elements to zero. Strings and containers start out empty, and stay so.
void zero_elements(DType dtype, void* to, int64_t count);

// What copying one element costs, in the operations by which parallel loops count their work.
inline int64_t copy_work(DType dtype) { return dtype == DType::String ? 256 : 1; }

// A copy between two layouts of one shape, planned once. Transposing, slicing, broadcasting and
// concatenating are all this.
class StridedCopy {
 public:
  StridedCopy(DType dtype, const Layout& from, const Layout& to);
  void operator()(const void* from, void* to) const;

 private:
  DType dtype_;
  std::array<Layout, 2> layouts_;  // source and target; the last two axes form one tile
};

}  // namespace graphkiln
