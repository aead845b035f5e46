#include "base/tensor/shape.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "base/error.h"

namespace graphkiln {

int64_t count_of(std::span<const int64_t> shape) {
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    require(size >= 0, "a dimension is negative: ", size);
    empty |= size == 0;
    count = checked_multiply(count, std::max<int64_t>(size, 1));
  }
  return empty ? 0 : count;
}

Ints dense_strides(const Shape& shape, const Ints& order) {
  Ints strides(shape.size());
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    const size_t axis = order.empty() ? i : order[i];
    strides[axis] = stride;
    stride = checked_multiply(stride, std::max<int64_t>(shape[axis], 1));
  }
  return strides;
}

size_t normalize_axis(int64_t axis, size_t rank) {
  const auto limit = static_cast<int64_t>(rank);
  require(axis >= -limit && axis < limit, "axis ", axis, " is out of range for rank ", rank);
  return axis < 0 ? axis + limit : axis;
}

Layout Layout::dense(const Shape& shape, const Ints& order) {
  return {shape, dense_strides(shape, order), 0};
}

bool Layout::is_dense(const Ints& order) const {
  int64_t stride = 1;
  for (size_t i = rank(); i-- > 0;) {
    const size_t axis = order.empty() ? i : order[i];
    if (shape[axis] != 1 && strides[axis] != stride) return count() == 0;
    stride *= shape[axis];
  }
  return true;
}

Ints Layout::order() const {
  Ints axes(rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, {}, [&](int64_t a) { return std::pair(-std::abs(strides[a]), a); });
  return axes;
}

Layout Layout::transposed(const Ints& permutation) const {
  Layout result = *this;
  for (size_t i = 0; i < permutation.size(); ++i) {
    result.shape[i] = shape[permutation[i]];
    result.strides[i] = strides[permutation[i]];
  }
  return result;
}

Layout Layout::broadcast(const Shape& target) const {
  require(rank() <= target.size(), "shape ", shape, " does not broadcast to ", target);
  Layout result{target, Ints(target.size()), offset};
  const size_t added = target.size() - rank();
  for (size_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] == 1) continue;
    require(shape[axis] == target[added + axis], "shape ", shape, " does not broadcast to ",
            target);
    result.strides[added + axis] = strides[axis];
  }
  return result;
}

bool Layout::reshape(const Shape& target) {
  if (is_dense()) {
    strides = dense_strides(target);
    shape = target;
    return true;
  }
  // Each contiguous run of the source must be cut up exactly by consecutive target axes.
  Layout runs = *this;
  coalesce({&runs, 1});
  Ints result(target.size());
  size_t run = runs.rank() - 1;
  int64_t taken = 1;
  for (size_t axis = target.size(); axis-- > 0;) {
    if (taken == runs.shape[run] && run > 0 && target[axis] != 1) {
      --run;
      taken = 1;
    }
    result[axis] = runs.strides[run] * taken;
    taken *= target[axis];
    if (runs.shape[run] % taken != 0) return false;
  }
  shape = target;
  strides = std::move(result);
  return true;
}

void coalesce(std::span<Layout> layouts, size_t min_rank) {
  size_t kept = 0;
  for (size_t axis = 0; axis < layouts[0].rank(); ++axis) {
    const int64_t size = layouts[0].shape[axis];
    if (size == 1) continue;
    const bool merges = kept > 0 && std::ranges::all_of(layouts, [&](const Layout& layout) {
                          return layout.strides[kept - 1] == layout.strides[axis] * size;
                        });
    if (!merges) ++kept;
    for (Layout& layout : layouts) {
      layout.shape[kept - 1] = merges ? layout.shape[kept - 1] * size : size;
      layout.strides[kept - 1] = layout.strides[axis];
    }
  }
  const size_t padding = kept < min_rank ? min_rank - kept : 0;
  for (Layout& layout : layouts) {
    layout.shape.resize(kept);
    layout.strides.resize(kept);
    layout.shape.insert(layout.shape.begin(), padding, 1);
    layout.strides.insert(layout.strides.begin(), padding, 0);
  }
}

}  // namespace graphkiln
