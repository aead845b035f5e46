// The part of the binder that spares a Concat or a cache its copies.

#include <algorithm>

#include "base/tensor/copy.h"
#include "ops/attention/cache_update.h"
#include "runtime/backend.h"
#include "runtime/memory/undo_log.h"

namespace graphkiln {
namespace {

// Rows shorter than this share their cache lines with too many others.
constexpr int64_t kLeastSpacedRow = 16;
constexpr int64_t kLeastSpare = 16;

bool is_dense_after(const Layout& layout, size_t axis) {
  int64_t stride = 1;
  for (size_t i = layout.rank(); i-- > axis + 1; stride *= layout.shape[i]) {
    if (layout.shape[i] != 1 && layout.strides[i] != stride) return false;
  }
  return true;
}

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

// The state with its new length, in the same memory if that has capacity. Either way it has a
// buffer of its own, so that a `Rebinder` follows it when it moves.
View Binder::extended_state(size_t axis) {
  const Shape shape = output_shape();
  const bool to_device = device_for(node()) != nullptr;
  const View past = to_device ? view_of(entry_->inputs[0]) : input(0);
  const Buffer& source = segment_.buffers[past.buffer];
  const int slot =
      source.home == Buffer::Home::Slot && source.on_device == to_device ? source.slot : -1;
  const auto reach = [&](int64_t length) {
    return to_device ? round_up(length, kRoundedTo) : length;
  };
  const bool is_fixed = shape == past.shape && schedule_.consumed.contains(entry_->inputs[0]);
  Capacity capacity = state(entry_->inputs[0]).capacity;
  // The other sizes of an empty past may be any.
  Shape grown = past.shape;
  grown[axis] = shape[axis];
  const bool fits =
      slot >= 0 && grown == shape &&
      (capacity.empty() ? is_fixed : capacity.shape[axis] - capacity.dropped >= reach(shape[axis]));
  if (!fits) capacity = {};
  if (!fits && !(is_fixed && to_device)) {
    capacity.shape = shape;
    capacity.shape[axis] = reach(checked_add(shape[axis], std::max(shape[axis] / 2, kLeastSpare)));
  }
  View result = add_buffer({.dtype = past.dtype, .on_device = to_device},
                           Layout::dense(fits || capacity.empty() ? shape : capacity.shape));
  Buffer& buffer = segment_.buffers[result.buffer];
  buffer.home = fits ? Buffer::Home::Slot : Buffer::Home::Heap;
  buffer.slot = slot;
  buffer.value = entry_->outputs[0];
  result.shape = shape;
  if (fits) {
    result.strides = past.strides;
    result.start = past.start;
  }
  state(entry_->outputs[0]).capacity = std::move(capacity);
  return result;
}

// What is still to be copied of the past, to the result of `extended_state`.
View Binder::unmoved_past(const View& extended, size_t axis) {
  View past = input(0);
  if (segment_.buffers[extended.buffer].home == Buffer::Home::Slot) past.shape[axis] = 0;
  return past;
}

// A window on the latest positions of a cache goes on growing where the cache would.
void Binder::keep_capacity(const View& whole, const View& window) {
  Capacity capacity = state(entry_->inputs[0]).capacity;
  if (capacity.empty()) return;
  Layout latest{window.shape, whole.strides};
  for (size_t axis = 0; axis < whole.rank(); ++axis) {
    const int64_t dropped = whole.shape[axis] - window.shape[axis];
    latest.offset += dropped * whole.strides[axis];
    capacity.dropped += dropped;
  }
  if (same_elements(window, whole.with(std::move(latest))))
    state(entry_->outputs[0]).capacity = std::move(capacity);
}

bool Binder::bind_cache_update() {
  using namespace caches;
  if (is_update(node()) && device_for(node()) != nullptr) {
    bind_device_update();
    return true;
  }
  if (!is_update(node()) || !backend_.concatenates_in_place() || !is_plain(out().dtype) ||
      product(*out().shape) == 0 || (has(Starts) && in(Starts).dtype != DType::Int64))
    return false;
  const View past = input(Past);
  View added = input(Added);
  const bool is_idle = added.count() == 0 && !has(Ends) && past.shape == output_shape();
  if (!entry_->in_place) {
    if (is_idle) set_output(Present, past);
    return is_idle;
  }
  const size_t axis = Update::axis_of(node(), past.rank());
  const View cache = extended_state(axis);
  set_output(Present, cache);
  const View moving = unmoved_past(cache, axis);
  if (!is_dense_after(added, axis)) added = dense_input(Added);
  const View starts = has(Starts) ? dense_input(Starts) : View{};
  const View ends = has(Ends) ? dense_input(Ends) : View{};
  Update update(node(), cache.dtype, past.shape[axis], cache, added, starts && starts.count() > 1);
  // A profile counts the bytes of the positions that are written, and not of the whole cache.
  Launch launch{.kernel = "append",
                .reads = {added, starts, ends, moving},
                .writes = {cache.with({added.shape, cache.strides}), View{}, View{}}};
  if (update.slides()) {
    set_output(Visible, cache);
    if (update.stages()) launch.writes[Visible] = output(Visible);
    launch.writes[First] = output(First);
  }
  std::optional<StridedCopy> move;
  if (moving.count() > 0) move.emplace(cache.dtype, moving, Layout{moving.shape, cache.strides});
  launch.run = [update = std::move(update), move = std::move(move)](const Frame& frame) {
    if (move) (*move)(frame.operands[3], frame.operands[4]);
    update({.cache = frame.operands[4],
            .added = frame.operands[0],
            .starts = frame.at<int64_t>(1),
            .ends = frame.at<int64_t>(2),
            .visible = frame.operands[5],
            .first = frame.at<int64_t>(6)},
           [&](std::byte* place, size_t bytes) {
             // Memory that the cache has just moved to does not outlast a failed run.
             if (!move) frame.undo->save(place, bytes);
           });
  };
  emit(std::move(launch));
  return true;
}

bool Binder::bind_concat() {
  if (node().type == "Concat" && device_for(node()) != nullptr) {
    bind_device_concat();
    return true;
  }
  if (node().type != "Concat" || !backend_.concatenates_in_place() || !is_plain(out().dtype))
    return false;
  const Shape shape = output_shape();
  const size_t axis = normalize_axis(attributes().get<int64_t>("axis"), shape.size());
  std::vector<View> parts(entry_->inputs.size());
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = input(i);

  View whole;
  if (entry_->in_place) {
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

  Launch launch{.kernel = entry_->in_place ? "append" : "concat"};
  std::vector<StridedCopy> copies;
  int64_t offset = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const View part = entry_->in_place && i == 0 ? unmoved_past(whole, axis) : parts[i];
    const View place = whole.with({part.shape, whole.strides, offset});
    offset += parts[i].shape[axis] * whole.strides[axis];
    if (!entry_->in_place && (part.count() == 0 || same_elements(part, place))) continue;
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
