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
  // What a decoder works out from its shapes is new at each token, so that is copied like an input.
  const Buffer& source = segment_.buffers[view.buffer];
  const bool is_passing =
      schedule_.writes_caches && source.slot >= 0 && !schedule_.values[source.slot]->constant();
  if (to_device && source.constant && !is_passing) {
    Tensor constant = device.resident(source.constant);
    constant.owner = device.owner(std::move(constant.owner));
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
  // Later records may share the copy, so a patch can make it again but not change it.
  if (patched_ == nullptr) records_.back().unique = true;
  if (patched_ != nullptr && !target) throw Diverged{};
  if (!target || (patched_ != nullptr && next_.buffers < patched_[1].buffers &&
                  made_[next_.buffers] == target.buffer)) {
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

const Device* Binder::device_for(const Node& node) const {
  const Device* device = backend_.device();
  return device != nullptr && device->runs(node) ? device : nullptr;
}

View Binder::rearranged(const View& view, const Node& node) {
  const bool by_device = on_device(view) || device_for(node) != nullptr;
  if (!by_device || !is_plain(view.dtype) || view.is_dense()) return dense(view);
  const View source = moved(view, true);
  View result = device_temporary(view.dtype, view.shape);
  backend_.device()->copy(*this, source, result);
  return result;
}

bool Binder::passes_device_values() const {
  return backend_.device() != nullptr && node().op->enter != nullptr &&
         node().type != "SequenceMap";
}

// An input of an If, Loop or Scan: on the host if its kernel reads it, and otherwise where it suits
// the body.
View Binder::body_input(size_t index) {
  const size_t own = node().inputs.size() - attributes().get<int64_t>("captures");
  const bool repeats = node().type != "If";
  const bool steers = node().type == "Scan"
                          ? index + attributes().get<int64_t>("num_scan_inputs") >= own
                          : index < 2;
  View view = view_of(entry_->inputs[index]);
  // A loop that does not run infers its shapes from the contents of short inputs.
  if ((steers && index < own) || !is_plain(view.dtype) ||
      view.count() <= (repeats ? Fact::kMostElements : 0))
    return dense_input(index);
  if (is(view.dtype, Floats) && (repeats || in(index).constant)) view = moved(view, true);
  if (!on_device(view)) return dense_input(index);
  view = rearranged(view, node());
  detach(view, entry_->inputs[index]);  // the body may hand it back
  return view;
}

}  // namespace graphkiln
