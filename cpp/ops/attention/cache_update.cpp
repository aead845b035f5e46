#include "ops/attention/cache_update.h"

#include <algorithm>

#include "base/system/cancellation.h"
#include "base/tensor/copy.h"
#include "ops/core/call.h"
#include "ops/support/broadcast.h"
#include "ops/support/choice.h"
#include "ops/support/indexing.h"
#include "ops/support/operands.h"

namespace graphkiln::caches {

using namespace helpers;

namespace {

bool is_circular(const Node& node) {
  return node.type != kUpdate && choice<bool>(node.attributes, "mode", {"linear", "circular"});
}

int64_t window_of(const Node& node) {
  const int64_t window = node.type == kUpdate ? node.attributes.integer("window", 0) : 0;
  require(window >= 0 && window <= INT32_MAX, "its window is out of range: ", window);
  return window;
}

// The length of a window's cache that was not given one. The room to spare lets it move its
// positions once in many steps.
int64_t full_length(int64_t window) { return window + std::max<int64_t>(window / 4, 16); }

// The result's shape, but for its length.
Dims shape_of_cache(Inference& rule, size_t axis) {
  Dims shape = rule.shape(Past);
  Dims added = shape;
  added[axis] = rule.shape(Added, shape.size())[axis];
  expect_shape(rule, Added, added);
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i != axis) shape[i] = unify(rule.shape(Added)[i], shape[i], "sizes");
  }
  return shape;
}

size_t check_operands(Inference& rule) {
  rule.expect_same_types(Past, Added);
  if (rule.has(Starts)) rule.expect(Starts, Integers);
  is_circular(rule.node);
  const size_t axis = Update::axis_of(rule.node, rule.rank(Past));
  require(axis > 0, "its axis cannot be the batch");
  return axis;
}

void infer_tensor_scatter(Inference& rule) {
  infer_same_shape(rule);
  const size_t axis = check_operands(rule);
  Dims shape = shape_of_cache(rule, axis);
  rule.set_shape(shape);
  expect_shape(rule, Starts, {shape[0]});
  shape[axis] = min(shape[axis], rule.shape(Added)[axis]);
  expect_shape(rule, Added, shape);
}

Dim grown_length(Inference& rule, const Dim& held, int64_t window) {
  if (window > 0 && held.is_constant() && held.value() >= window) return held;
  const Dim total = rule.elements(Total).at(0);
  if (window == 0) return max(held, total);
  if (!held.is_constant() || !total.is_constant()) return Dim::unknown();
  return total.value() < window ? max(held, total) : full_length(window);
}

void infer_update(Inference& rule) {
  const int64_t window = window_of(rule.node);
  require(rule.has(Ends) == (window > 0) && rule.output_count() == (window > 0 ? 3 : 1),
          "its inputs and outputs do not suit its window");
  for (size_t input = Starts; input < rule.input_count(); ++input)
    require(!rule.has(input) || rule.dtype(input) == DType::Int64, "its positions must be int64");
  rule.set_type(First, DType::Int64);
  const size_t axis = check_operands(rule);
  Dims shape = shape_of_cache(rule, axis);
  expect_shape(rule, Total, {1});
  if (window > 0) {
    require(shape.size() == 4 && axis == 2, "a window needs a cache with heads");
    for (const Operand operand : {Starts, Ends}) expect_shape(rule, operand, {shape[0]});
  }
  expect_broadcasts_to(rule.shape(Starts, 1), {shape[0]}, "past lengths");
  shape[axis] = grown_length(rule, shape[axis], window);
  rule.set_shape(Present, shape);
  rule.set_shape(First, {shape[0]});
  const Dim& steps = rule.shape(Added)[axis];
  shape[axis] =
      !steps.is_constant() ? Dim::unknown() : shape[axis] + (steps.value() > 1 ? steps : 0);
  rule.set_shape(Visible, std::move(shape));
}

void run_update(Call& call) {
  const Tensor& past = call.in(Past);
  const Tensor& present = call.out(Present);
  Layout place = present.layout();
  place.shape = past.shape;
  StridedCopy(past.dtype, past.layout(), place)(past.data, present.data);
  const Ints starts = call.has(Starts) ? call.in(Starts).to_ints() : Ints{0};
  const Update update(call.node, past.dtype, past.shape[Update::axis_of(call.node, past.rank())],
                      present.layout(), call.in(Added).layout(), starts.size() > 1);
  Update::Operands operands{present.data, call.in(Added).data, starts.data()};
  if (update.slides()) {
    operands.ends = call.in(Ends).as<int64_t>();
    operands.visible = call.out(Visible).data;
    operands.first = call.out(First).as<int64_t>();
  }
  update(operands, [](std::byte*, size_t) {});
  if (update.slides() && !update.stages())
    copy_elements(past.dtype, present.data, operands.visible, present.count());
}

void decompose_window(Builder& b, Value* starts, Value* total, int64_t window) {
  Value* past = b.in(Past);
  Value* held = length(b, past, 2);
  Value* steps = length(b, b.in(Added), 2);
  const auto where = [&](Value* condition, Size yes, Size no) {
    return b.op("Where", {condition, yes.in(b), no.in(b)});
  };
  Value* grown =
      where(compute(b, "Less", total, window), compute(b, "Max", held, total), full_length(window));
  Value* size = where(compute(b, "Less", held, window), grown, held);
  Value* stride = compute(b, "Max", compute(b, "Sub", size, window - 1), 1);
  const auto first_held = [&](Value* count) {
    Value* excess = compute(b, "Max", compute(b, "Sub", count, size), 0);
    Value* rounded = compute(b, "Add", excess, compute(b, "Sub", stride, 1));
    return compute(b, "Mul", compute(b, "Div", rounded, stride), stride);
  };
  Value* old_first = first_held(starts);
  Value* new_first = first_held(b.in(Ends));
  Value* both = compute(b, "Add", size, steps);
  Value* staged = b.op("TensorScatter", {pad_to(b, past, 2, both, 0), b.in(Added),
                                         compute(b, "Sub", starts, old_first)});
  const auto rows = [&](Value* first, Value* count) {
    Value* shift = reshape(b, compute(b, "Sub", first, old_first), {-1, 1, 1, 1});
    Value* places = compute(b, "Add", shift, unsqueeze(b, count_up(b, count), {1}));
    places = compute(b, "Min", places, compute(b, "Sub", both, 1));
    Value* shape = b.op("Shape", {slice(b, staged, 2, 0, count)});
    return b.op("GatherElements", {staged, b.op("Expand", {places, shape})},
                {{"axis", int64_t{2}}});
  };
  Value* stages = compute(b, "Greater", steps, 1);
  Value* first = where(stages, old_first, new_first);
  b.replace({rows(new_first, size), rows(first, where(stages, both, size)), first});
}

void decompose(Builder& b) {
  Value* past = b.in(Past);
  Value* total = b.in(Total);
  Value* starts = b.op("Expand", {b.in(Starts), length(b, past, 0)});
  if (const int64_t window = window_of(b.node)) return decompose_window(b, starts, total, window);
  const auto axis = static_cast<int64_t>(Update::axis_of(b.node, rank_of(past)));
  b.replace(b.op("TensorScatter", {pad_to(b, past, axis, total, 0), b.in(Added), starts},
                 {{"axis", axis}}));
}

const Operators registered{
    {.name = "TensorScatter",
     .inputs = {2, 3},
     .infer = infer_tensor_scatter,
     .kernel = run_update},
    {.name = kUpdate,
     .inputs = {4, 5},
     .outputs = {1, 3},
     .types = Floats | Integers,
     .infer = infer_update,
     .kernel = run_update,
     .decompose = decompose},
};

}  // namespace

Value* update(Builder& b, Value* past, Value* added, Value* starts, Value* total, int64_t axis) {
  return b.op(std::string(kUpdate), {past, added, starts, total}, {{"axis", axis}});
}

// The positions at one index of the axes ahead of the cache's own, as of one head.
class Update::Lane {
 public:
  Lane(const Update& update, const Operands& operands, int64_t index, Overwrite overwrite)
      : u_(update),
        size_(static_cast<int64_t>(size_of(u_.dtype_))),
        cache_(static_cast<std::byte*>(operands.cache) +
               offset_of(u_.cache_, index, u_.axis_) * size_),
        added_(static_cast<const std::byte*>(operands.added) +
               offset_of(u_.added_, index, u_.axis_) * size_),
        overwrite_(overwrite) {}

  int64_t bytes(int64_t rows) const { return rows * u_.width_ * size_; }
  const std::byte* row(int64_t at) const { return cache_ + bytes(at); }
  // The same, for writing this many.
  std::byte* rows(int64_t at, int64_t count) const {
    const int64_t old = std::min(at + count, u_.held_) - at;
    if (old > 0) overwrite_(cache_ + bytes(at), bytes(old));
    return cache_ + bytes(at);
  }
  void clear(std::byte* to, int64_t count) const {
    zero_elements(u_.dtype_, to, count * u_.width_);
  }
  // `to` may lie ahead of `from`, and overlap it.
  void move(const std::byte* from, std::byte* to, int64_t count) const {
    for (int64_t i = 0; i < count; ++i)
      copy_elements(u_.dtype_, from + bytes(i), to + bytes(i), u_.width_);
  }
  void copy_added(int64_t first, int64_t count, std::byte* to) const {
    const int64_t stride = u_.added_.strides[u_.axis_];
    const int64_t run = stride == u_.width_ ? count : 1;
    for (int64_t i = 0; i < count; i += run)
      copy_elements(u_.dtype_, added_ + (first + i) * stride * size_, to + bytes(i),
                    run * u_.width_);
  }

 private:
  const Update& u_;
  int64_t size_;
  std::byte* cache_;
  const std::byte* added_;
  Overwrite overwrite_;
};

size_t Update::axis_of(const Node& node, size_t rank) {
  return normalize_axis(node.attributes.integer("axis", -2), rank);
}

Update::Update(const Node& node, DType dtype, int64_t held, Layout cache, Layout added,
               bool starts_per_entry)
    : dtype_(dtype),
      cache_(std::move(cache)),
      added_(std::move(added)),
      axis_(axis_of(node, cache_.rank())),
      held_(held),
      length_(cache_.shape[axis_]),
      steps_(added_.shape[axis_]),
      width_(AxisSplit(cache_.shape, axis_).inner),
      window_(window_of(node)),
      lanes_(AxisSplit(cache_.shape, axis_).outer),
      circular_(is_circular(node)),
      starts_per_entry_(starts_per_entry) {}

// The oldest position that a window's cache holds after `total` have been added.
int64_t Update::first_held(int64_t total) const {
  const int64_t stride = std::max<int64_t>(length_ - window_ + 1, 1);
  return round_up(std::max<int64_t>(total - length_, 0), stride);
}

void Update::write(const Lane& lane, int64_t start) const {
  if (circular_) start = wrapped(start, length_);
  require(circular_ || (start >= 0 && start <= length_ - steps_), "cannot write ", steps_,
          " steps at ", start, " in a cache of ", length_);
  if (start > held_ || start + steps_ < length_)
    lane.clear(lane.rows(held_, length_ - held_), length_ - held_);
  const int64_t ahead = std::min(steps_, length_ - start);
  lane.copy_added(0, ahead, lane.rows(start, ahead));
  if (ahead < steps_) lane.copy_added(ahead, steps_ - ahead, lane.rows(0, steps_ - ahead));
}

// Returns the position with which `Visible` starts.
int64_t Update::slide(const Lane& lane, int64_t start, int64_t end, std::byte* visible) const {
  require(start >= 0 && start <= end && end - start <= steps_ && end <= INT64_MAX / 2,
          "cannot take ", steps_, " steps for the positions from ", start, " to ", end);
  const int64_t old_first = first_held(start);
  const int64_t new_first = first_held(end);
  const int64_t old = start - old_first;
  require(old <= held_ && (length_ >= window_ || end <= length_), "a cache of ", held_,
          " cannot hold a window of ", window_, " from position ", start, " to ", end);
  lane.clear(lane.rows(held_, length_ - held_), length_ - held_);
  if (stages()) {
    lane.move(lane.row(0), visible, old);
    lane.copy_added(0, steps_, visible + lane.bytes(old));
    lane.clear(visible + lane.bytes(old + steps_), length_ - old);
  }
  const int64_t kept = std::max<int64_t>(start - new_first, 0);
  if (new_first > old_first) lane.move(lane.row(old - kept), lane.rows(0, kept), kept);
  const int64_t fresh = end - new_first - kept;
  lane.copy_added(end - start - fresh, fresh, lane.rows(kept, fresh));
  return stages() ? old_first : new_first;
}

void Update::operator()(const Operands& operands, Overwrite overwrite) const {
  if (slides()) std::fill_n(operands.first, cache_.shape[0], 0);
  for (int64_t i = 0; i < lanes_; ++i) {
    check_cancelled_before(lanes_ * steps_);
    const Lane lane(*this, operands, i, overwrite);
    const int64_t entry = i / (lanes_ / cache_.shape[0]);
    const int64_t start =
        operands.starts != nullptr ? operands.starts[starts_per_entry_ ? entry : 0] : 0;
    if (!slides()) {
      write(lane, start);
      continue;
    }
    std::byte* visible =
        stages() ? static_cast<std::byte*>(operands.visible) + lane.bytes(i * (length_ + steps_))
                 : nullptr;
    operands.first[entry] = slide(lane, start, operands.ends[entry], visible);
  }
}

}  // namespace graphkiln::caches
