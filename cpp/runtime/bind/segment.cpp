#include "runtime/bind/segment.h"

#include "base/system/memory.h"
#include "runtime/device.h"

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

Tensor Slot::copy() const {
  const Device* device = Device::of(tensor);
  if (device == nullptr) return capacity.empty() ? tensor.clone() : tensor.gathered(layout());
  if (tensor.count() == 0) return Tensor::empty(tensor.dtype, tensor.shape);
  const int64_t extent = offset_of(layout(), tensor.count() - 1, tensor.rank()) + 1;
  const Tensor flat = Tensor::empty(tensor.dtype, {extent});
  device->download(flat.data, tensor.data, flat.bytes());
  return extent == tensor.count() ? flat.reshaped(tensor.shape) : flat.gathered(layout());
}

bool Segment::Guard::admits(const Slot& value) const {
  if (value.tensor.dtype != dtype || value.tensor.shape != shape || value.capacity != capacity ||
      (Device::of(value.tensor) != nullptr) != on_device)
    return false;
  return !contents ||
         identical(capacity.empty() && !on_device ? value.tensor : value.copy(), contents);
}

}  // namespace graphkiln
