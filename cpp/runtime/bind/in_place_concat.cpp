// The part of the binder that spares a Concat its copies.

#include <algorithm>

#include "base/tensor/copy.h"
#include "runtime/backend.h"

namespace graphkiln {
namespace {

// Rows shorter than this share their cache lines with too many others.
constexpr int64_t kLeastSpacedRow = 16;
constexpr int64_t kLeastSpare = 16;

}  // namespace

View Binder::place_in_concat(size_t index, const Ints& order, bool spaced) {
  const int slot = entry_->outputs[index];
  const auto found = schedule_.parts.find(slot);
  if (found == schedule_.parts.end() || !backend_.concatenates_in_place()) return {};
  const auto& [joined, axis, offset, length, total] = found->second;
  const DType dtype = out(index).dtype;
  const Shape shape = output_shape(index);
  if (!is_plain(dtype) || axis >= shape.size() || shape[axis] != length || count_of(shape) == 0)
    return {};
  Shape whole_shape = shape;
  whole_shape[axis] = total;
  Layout part{shape, dense_strides(whole_shape, order)};
  part.offset = offset * part.strides[axis];
  if (part.is_dense(order)) {
    part.strides = dense_strides(shape, order);
  } else if (const size_t innermost = order.empty() ? shape.size() - 1 : order.back();
             !spaced || axis != innermost || length < kLeastSpacedRow ||
             schedule_.values[slot]->uses() > 1) {
    return {};
  }
  refuse_patch();
  View& whole = concats_[joined];
  if (!whole) {
    whole = temporary(dtype, whole_shape, order);
    segment_.buffers[whole.buffer].value = joined;
  }
  if (whole.dtype != dtype || whole.shape != whole_shape || !whole.is_dense(order)) return {};
  return whole.with(std::move(part));
}

// The state with its new length, in the same memory if that has capacity.
View Binder::extended_state(size_t axis) {
  const Shape shape = output_shape();
  const View past = input(0);
  Shape capacity = state(entry_->inputs[0]).capacity;
  const bool fits = !capacity.empty() && capacity[axis] >= shape[axis] &&
                    segment_.buffers[past.buffer].home == Buffer::Home::Slot;
  if (!fits) {
    capacity = shape;
    capacity[axis] = checked_add(shape[axis], std::max(shape[axis] / 2, kLeastSpare));
  }
  View result = fits ? past : temporary(past.dtype, capacity);
  result.shape = shape;
  state(entry_->outputs[0]).capacity = std::move(capacity);
  return result;
}

bool Binder::bind_concat() {
  if (node().type != "Concat" || !backend_.concatenates_in_place() || !is_plain(out().dtype))
    return false;
  const Shape shape = output_shape();
  const size_t axis = normalize_axis(attributes().get<int64_t>("axis"), shape.size());
  std::vector<View> parts(entry_->inputs.size());
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = input(i);

  View whole;
  if (entry_->appends) {
    whole = extended_state(axis);
  } else if (const auto begun = concats_.find(entry_->outputs[0]); begun != concats_.end()) {
    refuse_patch();
    whole = begun->second;
  } else {
    // The largest part sets the layout, so that a channel-last region stays so.
    const View& largest = std::ranges::max_element(parts, {}, &View::count)[0];
    const bool keeps = node().output()->exposures == 0 && !largest.is_dense() &&
                       std::ranges::count(largest.strides, 0) == 0;
    whole = spaced_output(0, keeps ? largest.order() : Ints{});
  }
  set_output(0, whole);

  Launch launch{.kernel = entry_->appends ? "append" : "concat"};
  std::vector<StridedCopy> copies;
  int64_t offset = 0;
  for (const View& part : parts) {
    const View place = whole.with({part.shape, whole.strides, offset});
    offset += part.shape[axis] * whole.strides[axis];
    if (part.count() == 0 || same_elements(part, place)) continue;
    copies.emplace_back(part.dtype, part, place);
    launch.reads.push_back(part);
    launch.writes.push_back(place);
  }
  if (copies.empty()) return true;
  launch.run = [copies = std::move(copies)](const Frame& frame) {
    for (size_t i = 0; i < copies.size(); ++i)
      copies[i](frame.operands[i], frame.operands[copies.size() + i]);
  };
  emit(std::move(launch));
  return true;
}

}  // namespace graphkiln
