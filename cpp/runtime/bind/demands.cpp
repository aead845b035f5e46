// The part of the binder that serves kernels with their own strides, padding and alignment.

#include "base/system/memory.h"
#include "base/tensor/copy.h"
#include "runtime/bind/binder.h"

namespace graphkiln {
namespace {

bool has_strides(const Layout& layout, const Ints& strides) {
  for (size_t axis = 0; axis < layout.rank(); ++axis) {
    if (layout.shape[axis] != 1 && layout.strides[axis] != strides[axis]) return false;
  }
  return true;
}

Tensor laid_out(const Tensor& constant, const Demand& demand) {
  const size_t bytes = checked_multiply(demand.count, static_cast<int64_t>(size_of(demand.dtype)));
  const Tensor memory =
      Tensor::zeros(DType::UInt8, {static_cast<int64_t>(bytes + demand.alignment)});
  const Tensor result{
      demand.dtype, {demand.count}, aligned(memory.at(0), demand.alignment), memory.owner};
  StridedCopy(demand.dtype, constant.layout(), demand.layout)(constant.data, result.data);
  return result;
}

}  // namespace

// Raises the alignment of the view's buffer, where that is all it takes.
bool Binder::meet(const View& view, const Demand& demand) {
  Buffer& buffer = segment_.buffers[view.buffer];
  const size_t size = size_of(view.dtype);
  if (!has_strides(view, demand.layout.strides) || view.start + demand.count > buffer.count)
    return false;
  if (demand.alignment <= size) return true;
  if (buffer.home == Buffer::Home::Constant) {
    std::byte* start = buffer.constant.at(view.start);
    return aligned(start, demand.alignment) == start;
  }
  if (buffer.home == Buffer::Home::Slot || view.start * size % demand.alignment != 0) return false;
  buffer.alignment = std::max(buffer.alignment, demand.alignment);
  return true;
}

View Binder::temporary_as(const Demand& demand) {
  refuse_patch();
  const View memory = temporary(demand.dtype, {demand.count});
  if (demand.alignment > size_of(demand.dtype))
    segment_.buffers[memory.buffer].alignment = demand.alignment;
  return memory.with(demand.layout);
}

View Binder::input_as(size_t index, const Demand& demand) {
  refuse_patch();
  const View view = input(index);
  if (meet(view, demand)) return view.with(demand.layout);
  if (const Tensor& known = in(index).constant)
    return constant(laid_out(known, demand)).with(demand.layout);
  View result = temporary_as(demand);
  copy(view, result);
  return result;
}

View Binder::output_as(size_t index, const Demand& demand) {
  View view = temporary_as(demand);
  if (index >= entry_->outputs.size()) return view;
  segment_.buffers[view.buffer].value = entry_->outputs[index];
  set_output(index, view);
  return view;
}

View Binder::overwritten_input(size_t index, size_t output, const Demand& demand) {
  refuse_patch();
  const View source = input(index);
  const bool is_state = schedule_.consumed.contains(entry_->inputs[index]) &&
                        segment_.buffers[source.buffer].home == Buffer::Home::Slot;
  if (is_state && source.is_dense() && meet(source, demand)) {
    if (output < entry_->outputs.size()) set_output(output, source);
    return source.with(demand.layout);
  }
  // Where nothing else needs the input, the planner gives both one place, and nothing is copied.
  View target = output_as(output, demand);
  if (segment_.buffers[source.buffer].home == Buffer::Home::Arena) meet(source, demand);
  emit({.kernel = "copy-if-needed",
        .reads = {source},
        .writes = {target},
        .overwritable = {0},
        .run = [copy = StridedCopy(source.dtype, source, target)](const Frame& frame) {
          if (frame.operands[0] != frame.operands[1]) copy(frame.operands[0], frame.operands[1]);
        }});
  return target;
}

}  // namespace graphkiln
