#include "runtime/bind/binder.h"

#include <algorithm>

#include "base/system/memory.h"
#include "base/system/thread_pool.h"
#include "base/tensor/copy.h"
#include "ops/core/inference.h"
#include "runtime/backend.h"
#include "runtime/bind/traffic.h"
#include "runtime/memory/planner.h"

namespace graphkiln {
namespace {

// Whether every read of a buffer is of just the elements that the first write puts in their place.
bool may_overwrite(const Launch& launch, int buffer) {
  const View& write = launch.writes[0];
  for (size_t i = 0; i < launch.reads.size(); ++i) {
    const View& read = launch.reads[i];
    if (read.buffer != buffer) continue;
    if (std::ranges::count(launch.overwritable, i) == 0) return false;
    if (read.start != write.start || read.shape != write.shape || read.dtype != write.dtype)
      return false;
    for (size_t axis = 0; axis < write.rank(); ++axis) {
      if (write.shape[axis] != 1 && read.strides[axis] != write.strides[axis]) return false;
    }
  }
  return true;
}

int inner_axis(const Layout& layout) {
  int axis = static_cast<int>(layout.rank()) - 1;
  while (axis >= 0 && (layout.strides[axis] != 1 || layout.shape[axis] == 1)) --axis;
  return axis;
}

bool is_only_measured(const Value& value) {
  return value.exposures == 0 && std::ranges::all_of(value.users, [](const Node* user) {
           return user->type == "Shape" || user->type == "Size";
         });
}

// With leading axes of size one, up to the rank of `shape`.
View with_rank(View view, const Shape& shape) {
  const size_t added = shape.size() - std::min(view.rank(), shape.size());
  view.shape.insert(view.shape.begin(), added, 1);
  view.strides.insert(view.strides.begin(), added, 0);
  return view;
}

}  // namespace

Segment Binder::bind(const Schedule& schedule, size_t begin, std::span<const Slot> slots,
                     const Backend& backend, size_t margin) {
  Binder binder(schedule, slots, backend);
  binder.bind_from(begin, margin);
  return std::move(binder.segment_);
}

void Binder::bind_from(size_t begin, size_t margin) {
  bool alone = false;
  for (segment_.end = begin; segment_.end < schedule_.entries.size() && !alone; ++segment_.end) {
    entry_ = &schedule_.entries[segment_.end];
    // A Slice by run-time positions is bound anew for each, as in a loop over its input. It gets a
    // segment to itself, so that its neighbours are not.
    const auto varies = [&](int slot) { return slot >= 0 && !state(slot).fact->constant; };
    const auto& inputs = entry_->inputs;
    alone = node().type == "Slice" && std::any_of(inputs.begin() + 1, inputs.end(), varies);
    if (alone && segment_.end > begin) break;
    open_record();
    try {
      if (!bind_node(segment_.end == begin)) break;
    } catch (const Error& error) {
      throw blame(node(), error);
    }
    defined_.insert(defined_.end(), entry_->outputs.begin(), entry_->outputs.end());
  }
  records_.resize(segment_.end - begin);
  export_live_values();
  open_record();
  segment_.margin = margin;
  segment_.arena_bytes = plan_arena(segment_.buffers, false, margin);
  if (backend_.device() != nullptr)
    segment_.device_arena_bytes = plan_arena(segment_.buffers, true);
}

void Binder::open_record() { records_.push_back({made_.size(), segment_.steps.size()}); }

std::span<const int> Binder::buffers_of(size_t record) const {
  return std::span(made_).first(records_[record + 1].buffers).subspan(records_[record].buffers);
}

std::span<Step> Binder::steps_of(size_t record) {
  return std::span(segment_.steps)
      .first(records_[record + 1].steps)
      .subspan(records_[record].steps);
}

void Binder::patch(size_t record, FunctionRef<bool()> bind) {
  patched_ = &records_[record];
  next_ = *patched_;
  if (!bind() || next_.buffers != patched_[1].buffers || next_.steps != patched_[1].steps)
    throw Diverged{};
}

// Called by what ties a record to others.
void Binder::refuse_patch() {
  if (patched_ != nullptr) throw Diverged{};
  records_.back().unique = true;
}

Binder::State& Binder::state(int slot) {
  State& state = states_[slot];
  if (state.fact != nullptr) return state;
  const Value& value = *schedule_.values[slot];
  state.fact = &value.fact;
  if (value.producer == nullptr && value.constant()) return state;
  if (patched_ != nullptr) throw Diverged{};
  const auto& [tensor, known, capacity] = slots_[slot];
  state.capacity = capacity;
  state.guard = static_cast<int>(segment_.guards.size());
  segment_.guards.push_back(
      {slot, tensor.dtype, tensor.shape, capacity, Device::of(tensor) != nullptr, {}});
  state.bound =
      known ? Fact::of(*peek(slot)) : Fact{.dtype = tensor.dtype, .shape = to_dims(tensor.shape)};
  state.bound.item = value.fact.item;
  state.fact = &state.bound;
  return state;
}

const Tensor* Binder::peek(int slot) {
  const int guard = state(slot).guard;
  if (guard < 0) return nullptr;
  Tensor& contents = segment_.guards[guard].contents;
  if (!contents && patched_ != nullptr) throw Diverged{};
  if (!contents) contents = slots_[slot].copy();
  // The guards may move while a rule still holds this.
  return &(state(slot).bound.constant = contents);
}

// Returns false if the node must wait for results of this segment.
bool Binder::bind_node(bool first) {
  std::vector<const Fact*> inputs;
  inputs.reserve(entry_->inputs.size());
  for (const int slot : entry_->inputs) {
    if (slot >= 0 && state(slot).pending) return false;
    inputs.push_back(slot >= 0 ? state(slot).fact : nullptr);
  }
  if (lacks_starts() && !first) return false;
  Inference rule(node(), std::move(inputs), [&](size_t i) { return peek(entry_->inputs[i]); });
  std::vector<Fact>& facts = rule.run();
  const auto concrete = [](const Fact& fact) {
    return fact.shape && std::ranges::all_of(*fact.shape, &Dim::is_constant);
  };
  bool settled = std::ranges::all_of(facts, concrete);
  if (rule.lacked_contents() && !first && (!settled || node().op->view != nullptr)) return false;

  // Only the run tells where a body's results are.
  const bool is_late = passes_device_values();
  settled = settled && !is_late;
  bool computed = true;
  bool empty = settled;
  for (size_t i = 0; i < facts.size(); ++i) {
    State& output = states_[entry_->outputs[i]];
    output.capacity = {};
    output.bound = facts[i];
    output.fact = &output.bound;
    output.pending = !concrete(facts[i]) || (is_late && is_plain(facts[i].dtype));
    computed = computed && facts[i].constant;
    empty = empty && product(*facts[i].shape) == 0;
  }
  if (computed) return true;
  if (!settled && patched_ == nullptr) records_.back().unique = true;
  if (node().type == kRounding) {
    bind_rounding();
  } else if (empty) {
    for (size_t i = 0; i < facts.size(); ++i) output(i);
  } else if (node().op->view != nullptr) {
    bind_views(rule);
  } else if (!settled || !(backend_.bind(*this) || bind_concat() || bind_cache_update())) {
    bind_portable();
  }
  return true;
}

void Binder::bind_views(Inference& rule) {
  for (size_t i = 0; i < entry_->outputs.size(); ++i) {
    require(!state(entry_->outputs[i]).pending, "the shape of its result cannot be determined");
    View source = view_of(entry_->inputs[0]);
    Layout layout = static_cast<const Layout&>(source);
    const bool is_view = node().op->view(rule, i, layout);
    if (!is_view && is_only_measured(*node().outputs[i])) {
      // Any elements will do, as for the repeated keys of which a decoder asks only the length.
      layout.shape = output_shape(i);
      layout.strides.assign(layout.rank(), 0);
    } else if (!is_view) {
      source = backend_.device() != nullptr ? rearranged(source, node()) : dense_input(0);
      layout = static_cast<const Layout&>(source);
      node().op->view(rule, i, layout);
    }
    set_output(i, source.with(std::move(layout)));
    if (entry_->in_place) keep_capacity(source, state(entry_->outputs[i]).view);
  }
}

void Binder::bind_portable() {
  if (node().op->kernel == nullptr) unsupported("it has no kernel for these operands");
  Ints present;
  for (size_t i = 0; i < entry_->inputs.size(); ++i) {
    if (has(i) && in(i).dtype != DType::Undefined) present.push_back(static_cast<int64_t>(i));
  }
  const bool keeps = (node().op->flags & KeepsLayout) != 0 && !state(entry_->outputs[0]).pending;
  Launch launch = keeps ? elementwise("portable", present) : Launch{.kernel = "portable"};
  const Ints order = keeps ? launch.writes[0].order() : Ints{};
  // Tensors that lack only their addresses. Those without an operand have no address to get.
  const auto tensor_of = [&](const View& view) -> Tensor {
    return {view.dtype, view.rank() == order.size() ? view.transposed(order).shape : view.shape};
  };
  std::vector<Tensor> inputs(entry_->inputs.size());
  std::vector<Tensor> outputs(entry_->outputs.size());
  std::vector<int> late_slots;
  std::vector<std::pair<size_t, size_t>> owned;  // inputs on a device, and their operands
  for (size_t i = 0; i < present.size(); ++i) {
    if (!keeps)
      launch.reads.push_back(passes_device_values() ? body_input(present[i])
                                                    : dense_input(present[i]));
    if (on_device(launch.reads[i])) owned.emplace_back(present[i], i);
    inputs[present[i]] = tensor_of(launch.reads[i]);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool late = state(entry_->outputs[i]).pending;
    late_slots.push_back(late ? entry_->outputs[i] : -1);
    if (!late && (!keeps || i > 0)) launch.writes.push_back(output(i));
    outputs[i] = late ? Tensor{out(i).dtype} : tensor_of(launch.writes.back());
  }
  launch.run = [&node = node(), inputs = std::move(inputs), outputs = std::move(outputs),
                late_slots = std::move(late_slots), owned = std::move(owned),
                order](const Frame& frame) {
    std::vector<Tensor> reads = inputs;
    std::vector<Tensor> writes = outputs;
    void* const* address = frame.operands;
    for (Tensor& tensor : reads) tensor.data = tensor ? *address++ : nullptr;
    for (const auto& [input, operand] : owned) reads[input].owner = frame.owner(operand);
    for (size_t i = 0; i < writes.size(); ++i)
      writes[i].data = late_slots[i] < 0 ? *address++ : nullptr;
    writes = Call(node, std::move(reads), std::move(writes), frame.run_body, order).run();
    for (size_t i = 0; i < writes.size(); ++i) {
      if (late_slots[i] < 0) continue;
      frame.slots[late_slots[i]] = {writes[i].data != nullptr ? std::move(writes[i]) : Tensor{}};
    }
  };
  emit(std::move(launch));
}

void Binder::detach(const View& view, int slot) {
  Buffer& buffer = segment_.buffers[view.buffer];
  if (buffer.home != Buffer::Home::Arena) return;
  if (patched_ != nullptr) throw Diverged{};
  buffer.home = Buffer::Home::Heap;
  buffer.value = slot;
}

Segment::Export Binder::export_value(int slot) {
  entry_ = &schedule_.entries[segment_.end - 1];
  const State& value = state(slot);
  View view = view_of(slot);
  if (value.capacity.empty()) {
    view = rearranged(view, *schedule_.values[slot]->producer);
    // A few integers are likely to decide a shape or a branch, which the host must see.
    const auto output = schedule_.stays.find(slot);
    const bool stays = output != schedule_.stays.end() ? output->second
                                                       : view.count() > Fact::kMostElements ||
                                                             !is(view.dtype, Integers | Bools);
    if (!stays || view.count() == 0) view = moved(view, false);
  }
  detach(view, slot);
  return {slot, view, value.capacity, static_cast<bool>(value.fact->constant)};
}

void Binder::export_live_values() {
  const auto expires = [&](int slot) { return schedule_.last_use[slot] < segment_.end; };
  for (const Segment::Guard& guard : segment_.guards) {
    if (expires(guard.slot)) segment_.expired.push_back(guard.slot);
  }
  for (const int slot : defined_) {
    if (expires(slot) || state(slot).pending) continue;
    open_record();
    segment_.exports.push_back(export_value(slot));
  }
}

View Binder::add_buffer(Buffer buffer, Layout layout) {
  buffer.count = layout.count();
  View view{std::move(layout), buffer.dtype, static_cast<int>(segment_.buffers.size()), 0};
  if (patched_ == nullptr) {
    if (buffer.slot < 0) made_.push_back(view.buffer);
    segment_.buffers.push_back(std::move(buffer));
    return view;
  }
  if (buffer.slot >= 0 || next_.buffers == patched_[1].buffers) throw Diverged{};
  Buffer& old = segment_.buffers[view.buffer = made_[next_.buffers++]];
  if (old.dtype != buffer.dtype || old.constant.dtype != buffer.constant.dtype) throw Diverged{};
  old.count = buffer.count;
  old.constant = std::move(buffer.constant);
  return view;
}

View Binder::view_of(int slot) {
  State& value = state(slot);
  if (value.view) return value.view;
  const Tensor& constant = value.fact->constant;
  const Buffer buffer{.home = constant ? Buffer::Home::Constant : Buffer::Home::Slot,
                      .dtype = constant ? constant.dtype : slots_[slot].tensor.dtype,
                      .on_device = !constant && Device::of(slots_[slot].tensor) != nullptr,
                      .constant = constant,
                      .slot = slot};
  return value.view = add_buffer(buffer, constant ? constant.layout() : slots_[slot].layout());
}

Shape Binder::output_shape(size_t output) { return out(output).concrete_shape().value_or(Shape{}); }

View Binder::input(size_t index) {
  require(has(index), "its input ", index, " is missing");
  return moved(view_of(entry_->inputs[index]), false);
}

View Binder::dense_input(size_t index, const Ints& order) {
  View view = input(index);
  if (view.is_dense(order)) return dense(view, order);
  std::vector<View>& copies = state(entry_->inputs[index]).copies;
  const auto found = std::ranges::find_if(copies, [&](const View& v) { return v.is_dense(order); });
  if (found == copies.end()) return copies.emplace_back(dense(view, order));
  if (patched_ == nullptr) records_.back().unique = true;
  return dense(*found, order);
}

View Binder::dense(const View& view, const Ints& order) {
  if (view.is_dense(order)) return view.with(Layout::dense(view.shape, order));
  View result = temporary(view.dtype, view.shape, order);
  copy(view, result);
  return result;
}

View Binder::output(size_t index, const Ints& order) {
  View view = place_in_concat(index, order, false);
  if (!view) {
    view = temporary(out(index).dtype, output_shape(index), order);
    segment_.buffers[view.buffer].value = entry_->outputs[index];
  }
  set_output(index, view);
  return view;
}

View Binder::spaced_output(size_t index, const Ints& order) {
  View view = place_in_concat(index, order, true);
  if (!view) return output(index, order);
  set_output(index, view);
  return view;
}

Launch Binder::elementwise(std::string_view kernel, const Ints& inputs, bool strided,
                           const View& anchor) {
  const Shape shape = output_shape();
  Launch launch{.kernel = kernel};
  for (const int64_t i : inputs)
    launch.reads.push_back(with_rank(i < 0 ? anchor : input(i), shape));
  std::vector<Ints> orders;
  for (const View& view : launch.reads) {
    bool whole = view.rank() == shape.size();
    for (size_t axis = 0; whole && axis < shape.size(); ++axis)
      whole = shape[axis] == 1 || (view.shape[axis] != 1 && view.strides[axis] != 0);
    if (whole) orders.push_back(view.order());
  }
  const auto votes = [&](const Ints& order) { return std::ranges::count(orders, order); };
  const Ints order = orders.empty() ? Ints{} : *std::ranges::max_element(orders, {}, votes);
  launch.writes = {strided ? spaced_output(0, order) : output(0, order)};
  const int inner = inner_axis(launch.writes[0]);
  for (size_t i = 0; i < inputs.size(); ++i) {
    View& view = launch.reads[i];
    const auto is_usable = [&] {
      return view.shape[inner] == 1 || uint64_t(view.strides[inner]) < 2;
    };
    if (view.count() == 1 || (strided && is_usable())) continue;
    const bool as_given = inputs[i] >= 0 && input(inputs[i]).rank() == shape.size();
    view = as_given ? dense_input(inputs[i], order) : dense(view, order);
  }
  return launch;
}

void Binder::set_output(size_t index, View view) {
  state(entry_->outputs.at(index)).view = std::move(view);
}

View Binder::temporary(DType dtype, const Shape& shape, const Ints& order) {
  const auto home = is_plain(dtype) ? Buffer::Home::Arena : Buffer::Home::Heap;
  return add_buffer({.home = home, .dtype = dtype}, Layout::dense(shape, order));
}

View Binder::constant(const Tensor& tensor) {
  return add_buffer({.home = Buffer::Home::Constant, .dtype = tensor.dtype, .constant = tensor},
                    tensor.layout());
}

void Binder::copy(const View& from, const View& to) {
  emit({.kernel = "copy",
        .reads = {from},
        .writes = {to},
        .run = [copy = StridedCopy(from.dtype, from, to)](const Frame& frame) {
          copy(frame.operands[0], frame.operands[1]);
        }});
}

void Binder::emit(Launch launch) {
  if (patched_ != nullptr && next_.steps == patched_[1].steps) throw Diverged{};
  const int now = static_cast<int>(patched_ != nullptr ? next_.steps++ : segment_.steps.size());
  Step step{.node = &node(),
            .kernel = launch.kernel,
            .micro_kernel = launch.micro_kernel,
            .flops = launch.flops,
            .traffic = traffic_of(node(), launch),
            .inner_axis = launch.writes.empty() ? -1 : inner_axis(launch.writes[0]),
            .signature = launch.signature,
            .run = std::make_shared<const decltype(launch.run)>(std::move(launch.run))};
  const auto touch = [&](int index) {
    Buffer& buffer = segment_.buffers[index];
    if (buffer.first < 0) buffer.first = now;
    buffer.last = std::max(buffer.last, now);
  };
  step.operands.reserve(launch.reads.size() + launch.writes.size());
  for (const auto* views : {&launch.reads, &launch.writes}) {
    for (const View& view : *views) {
      const auto size = static_cast<int64_t>(size_of(view.dtype));
      step.operands.push_back({view.buffer, view.start * size});
      if (view) touch(view.buffer);
    }
  }
  if (launch.workspace > 0) {
    const int64_t bytes = round_up(static_cast<int64_t>(launch.workspace), kAlignment);
    step.workspace_bytes = bytes;
    step.workspace = temporary(DType::UInt8, {run_context().threads, bytes}).buffer;
    touch(step.workspace);
  }
  std::vector<int> donors;
  Buffer* target =
      launch.overwritable.empty() ? nullptr : &segment_.buffers[launch.writes[0].buffer];
  for (const size_t read : launch.overwritable) {
    const int donor = launch.reads[read].buffer;
    if (target->first == now && may_overwrite(launch, donor)) donors.push_back(donor);
  }
  if (patched_ == nullptr) {
    if (!donors.empty()) target->donors = std::move(donors);
    segment_.steps.push_back(std::move(step));
    return;
  }
  Step& old = segment_.steps[now];
  const auto had_donors = [&](const Step::Operand& operand) {
    return operand.buffer >= 0 && segment_.buffers[operand.buffer].first == now &&
           !segment_.buffers[operand.buffer].donors.empty();
  };
  constexpr auto buffer = &Step::Operand::buffer;
  if (!std::ranges::equal(old.operands, step.operands, {}, buffer, buffer) ||
      old.workspace != step.workspace || old.kernel != step.kernel ||
      (donors.empty() ? std::ranges::any_of(old.operands, had_donors) : donors != target->donors))
    throw Diverged{};
  old = std::move(step);
}

}  // namespace graphkiln
