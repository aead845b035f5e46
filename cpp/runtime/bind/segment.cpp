#include "runtime/bind/segment.h"

#include "base/system/memory.h"

namespace graphkiln {

size_t Buffer::slack() const { return alignment > kAlignment ? alignment - kAlignment : 0; }

bool same_elements(const View& a, const View& b) {
  if (a.buffer != b.buffer || a.start != b.start || a.shape != b.shape) return false;
  for (size_t axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] != 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

Layout Slot::layout() const {
  return {tensor.shape, dense_strides(capacity.empty() ? tensor.shape : capacity.shape)};
}

Tensor Slot::copy() const { return capacity.empty() ? tensor.clone() : tensor.gathered(layout()); }

bool Segment::Guard::admits(const Slot& value) const {
  if (value.tensor.dtype != dtype || value.tensor.shape != shape || value.capacity != capacity)
    return false;
  return !contents || identical(capacity.empty() ? value.tensor : value.copy(), contents);
}

}  // namespace graphkiln
