// The part of the binder that writes to caches on a device. Positions are bound like shapes, so
// each write is a plain copy, whose operator is prepared once and whose address a `Rebinder` moves
// on.

#include <algorithm>

#include "ops/attention/cache_update.h"
#include "ops/support/indexing.h"
#include "runtime/backend.h"
#include "runtime/memory/undo_log.h"

namespace graphkiln {
namespace {

View along(const View& view, size_t axis, int64_t start, int64_t length) {
  Layout layout = view;
  layout.offset = start * view.strides[axis];
  layout.shape[axis] = length;
  return view.with(std::move(layout));
}

}  // namespace

bool Binder::writes_cache() const {
  return caches::is_update(node()) || (entry_->in_place && node().type == "Concat");
}

// Whether an update has to wait for this segment to compute its positions.
bool Binder::lacks_starts() {
  using caches::Starts;
  return device_for(node()) != nullptr && caches::is_update(node()) && has(Starts) &&
         !in(Starts).constant && contents(Starts) == nullptr;
}

// The place is another in each run, so the copy is kept out of its neighbours' recordings.
void Binder::write_on_device(const View& from, const View& to) {
  if (to.count() == 0) return;
  const auto next_step = [&] { return patched_ != nullptr ? next_.steps : segment_.steps.size(); };
  const size_t first = next_step();
  backend_.device()->copy(*this, moved(from, true), to);
  for (size_t step = first; step < next_step(); ++step) segment_.steps[step].signature = 0;
}

// Makes the node's result. It starts with the past, and has zeros from a position on.
View Binder::cache_on_device(size_t axis, int64_t zeros_from) {
  const View past = view_of(entry_->inputs[0]);
  View cache =
      entry_->in_place ? extended_state(axis) : device_temporary(past.dtype, output_shape());
  set_output(0, cache);
  const bool moves = segment_.buffers[cache.buffer].home != Buffer::Home::Slot;
  if (moves) write_on_device(past, along(cache, axis, 0, past.shape[axis]));
  Capacity& capacity = state(entry_->outputs[0]).capacity;
  const int64_t room =
      capacity.empty() ? cache.shape[axis] : capacity.shape[axis] - capacity.dropped;
  if ((std::exchange(capacity.stale, false) || moves) && room > zeros_from) {
    write_on_device(constant(Tensor::zeros(past.dtype, {})),
                    along(cache, axis, zeros_from, room - zeros_from));
  }
  return cache;
}

void Binder::save_for_undo(const View& rows, size_t axis) {
  const View saved = device_temporary(rows.dtype, rows.shape);
  segment_.buffers[saved.buffer].home = Buffer::Home::Heap;
  write_on_device(rows, saved);
  const auto run = [&device = *backend_.device(), rows, axis](const Frame& frame) {
    frame.undo->add([&device, rows, axis, from = frame.at<std::byte>(0),
                     to = frame.at<std::byte>(1),
                     owners = std::pair(frame.owner(0), frame.owner(1))] {
      const AxisSplit split(rows.shape, axis);
      const auto size = static_cast<int64_t>(size_of(rows.dtype));
      const int64_t bytes = split.length * split.inner * size;
      for (int64_t lane = 0; lane < split.outer; ++lane)
        device.copy_bytes(to + offset_of(rows, lane, axis) * size, from + lane * bytes, bytes);
    });
  };
  emit({.kernel = "save", .reads = {saved, rows}, .run = run});
}

void Binder::bind_device_concat() {
  const Shape shape = output_shape();
  const size_t axis = normalize_axis(attributes().get<int64_t>("axis"), shape.size());
  const View cache = cache_on_device(axis, shape[axis]);
  int64_t start = view_of(entry_->inputs[0]).shape[axis];
  for (size_t i = 1; i < entry_->inputs.size(); ++i) {
    const View part = view_of(entry_->inputs[i]);
    write_on_device(part, along(cache, axis, start, part.shape[axis]));
    start += part.shape[axis];
  }
}

void Binder::bind_device_update() {
  using namespace caches;
  const View added = view_of(entry_->inputs[Added]);
  const size_t axis = Update::axis_of(node(), added.rank());
  const int64_t held = view_of(entry_->inputs[Past]).shape[axis];
  const int64_t length = output_shape()[axis];
  const int64_t steps = added.shape[axis];
  Ints starts = has(Starts) ? in(Starts).constant.to_ints() : Ints{0};
  if (std::ranges::count(starts, starts.at(0)) == std::ssize(starts)) starts.resize(1);
  const bool is_circular = node().type != kUpdate && attributes().text("mode", "") == "circular";
  for (int64_t& start : starts) {
    if (is_circular) start = wrapped(start, length);
    require(is_circular || (start >= 0 && start <= length - steps), "cannot write ", steps,
            " steps at ", start, " in a cache of ", length);
  }
  const bool leaves_no_gap = starts.size() == 1 && starts[0] <= held && starts[0] + steps >= length;
  const View cache = cache_on_device(axis, leaves_no_gap ? length : held);
  // Memory that the cache has just moved to does not outlast a failed run.
  const bool is_state = segment_.buffers[cache.buffer].home == Buffer::Home::Slot;
  for (int64_t entry = 0; entry < std::ssize(starts) && steps > 0; ++entry) {
    const auto own = [&](const View& all) {
      return starts.size() > 1 ? along(all, 0, entry, 1) : all;
    };
    const auto write = [&](int64_t first, int64_t count, int64_t at) {
      if (const int64_t old = std::min(count, held - at); is_state && old > 0)
        save_for_undo(along(own(cache), axis, at, old), axis);
      write_on_device(along(own(moved(added, true)), axis, first, count),
                      along(own(cache), axis, at, count));
    };
    const int64_t ahead = std::min(steps, length - starts[entry]);
    write(0, ahead, starts[entry]);
    if (ahead < steps) write(ahead, steps - ahead, 0);
  }
}

void Binder::bind_rounding() {
  using namespace rounding;
  const auto view = [&](size_t input) { return view_of(entry_->inputs[input]); };
  const int64_t length = view(Keys).shape[kAxis];
  const int64_t rounded = round_up(length, kRoundedTo);
  const auto has_room = [&](size_t input, size_t cache) {
    const Capacity& capacity = state(entry_->inputs[cache]).capacity;
    return !capacity.empty() && !capacity.stale && on_device(view(cache)) &&
           view(input).shape[kAxis] == length && same_elements(view(input), view(cache)) &&
           capacity.shape[kAxis] - capacity.dropped >= rounded;
  };
  const bool rounds = has_room(Keys, KeyCache) && has_room(Vals, ValueCache) &&
                      (!has(Mask) || view(Mask).shape.back() == length);
  for (size_t i = 0; i < entry_->outputs.size(); ++i) {
    if (!has(i)) continue;
    View result = view(i);
    if (rounds && i <= Vals) result = along(view(KeyCache + i), kAxis, 0, rounded);
    if (rounds && i == Mask) result = view(PaddedMask);
    state(entry_->outputs[i]).bound.shape = to_dims(result.shape);
    set_output(i, std::move(result));
  }
}

}  // namespace graphkiln
