// The part of the binder that moves values between the host and a device.
#include "runtime/backend.h"

namespace graphkiln {

bool Binder::on_device(const View& view) const { return segment_.buffers[view.buffer].on_device; }

View Binder::device_input(size_t index) {
  require(has(index), "its input ", index, " is missing");
  return moved(view_of(entry_->inputs[index]), true);
}

View Binder::device_temporary(DType dtype, const Shape& shape) {
  return add_buffer({.dtype = dtype, .on_device = true}, Layout::dense(shape));
}

View Binder::moved(View view, bool to_device) {
  if (on_device(view) == to_device) return view;
  const Device& device = *backend_.device();
  const auto fresh = [&](const Shape& shape) {
    return add_buffer({.dtype = view.dtype, .on_device = to_device}, Layout::dense(shape));
  };
  if (view.count() == 0) return fresh(view.shape);
  if (const Buffer& source = segment_.buffers[view.buffer]; to_device && source.constant) {
    const Tensor constant = device.resident(source.constant);
    view.buffer = this->constant(constant).buffer;
    segment_.buffers[view.buffer].on_device = true;
    return view;
  }

  // Everything from the view's lowest element to its highest moves, so its strides still hold.
  int64_t low = view.start;
  int64_t high = view.start;
  for (size_t axis = 0; axis < view.rank(); ++axis) {
    (view.strides[axis] < 0 ? low : high) += (view.shape[axis] - 1) * view.strides[axis];
  }
  View& target = transfers_[{view.buffer, low, high}];
  if (!target) {
    target = fresh({high - low + 1});
    emit(
        {.kernel = to_device ? "upload" : "download",
         .reads = {view.with({target.shape, {1}, low - view.start})},
         .writes = {target},
         .run = [&device, to_device, bytes = target.count() * size_of(view.dtype)](const Frame& f) {
           to_device ? device.upload(f.operands[1], f.operands[0], bytes)
                     : device.download(f.operands[1], f.operands[0], bytes);
         }});
  }
  view.buffer = target.buffer;
  view.start -= low;
  return view;
}

View Binder::rearranged(const View& view) {
  if (backend_.device() == nullptr || !is_plain(view.dtype) || view.is_dense()) return dense(view);
  const View source = moved(view, true);
  View result = device_temporary(view.dtype, view.shape);
  backend_.device()->copy(*this, source, result);
  return result;
}

}  // namespace graphkiln
