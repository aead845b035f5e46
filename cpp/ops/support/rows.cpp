#include "ops/support/rows.h"

#include "base/system/thread_pool.h"
#include "base/tensor/copy.h"

namespace graphkiln {

Rows::Rows(const Tensor& tensor, AxisSet axes) : rows_(tensor), home_(tensor.data) {
  Ints permutation;
  for (const bool along : {false, true}) {
    for (size_t axis = 0; axis < tensor.rank(); ++axis) {
      if (axes[axis] != along) continue;
      permutation.push_back(static_cast<int64_t>(axis));
      (along ? length_ : count_) *= tensor.shape[axis];
    }
  }
  transposed_ = tensor.layout().transposed(permutation);
}

Rows Rows::reading(const Tensor& tensor, AxisSet axes) {
  Rows rows(tensor, axes);
  if (!rows.transposed_.is_dense()) rows.rows_ = tensor.gathered(rows.transposed_);
  return rows;
}

Rows Rows::writing(const Tensor& tensor, AxisSet axes) {
  Rows rows(tensor, axes);
  if (!rows.transposed_.is_dense())
    rows.rows_ = Tensor::empty(tensor.dtype, rows.transposed_.shape);
  return rows;
}

void Rows::store() const {
  if (rows_.data != home_) StridedCopy(rows_.dtype, rows_.layout(), transposed_)(rows_.data, home_);
}

void Rows::for_each(FunctionRef<void(int64_t)> body) const {
  parallel_ranges(count_, 4 * length_ + 8, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

}  // namespace graphkiln
