#include "runtime/binder.h"

#include <algorithm>

#include "base/copy.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "ops/inference.h"
#include "runtime/backend.h"
#include "runtime/planner.h"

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

}  // namespace

Segment Binder::bind(const Schedule& schedule, size_t begin, std::span<const Slot> slots,
                     const Backend& backend) {
  Binder binder(schedule, slots, backend);
  Segment& segment = binder.segment_;
  bool alone = false;
  for (segment.end = begin; segment.end < schedule.entries.size() && !alone; ++segment.end) {
    binder.entry_ = &schedule.entries[segment.end];
    // A Slice by run-time positions is bound anew for each, as in a loop over its input. It gets a
    // segment to itself, so that its neighbours are not.
    const auto varies = [&](int slot) { return slot >= 0 && !binder.state(slot).fact->constant; };
    const auto& inputs = binder.entry_->inputs;
    alone = binder.node().type == "Slice" && std::any_of(inputs.begin() + 1, inputs.end(), varies);
    if (alone && segment.end > begin) break;
    try {
      if (!binder.bind_node(segment.end == begin)) break;
    } catch (const Error& error) {
      throw blame(binder.node(), error);
    }
  }
  binder.export_live_values();
  segment.arena_bytes = plan_arena(segment.buffers);
  if (backend.device() != nullptr) segment.device_arena_bytes = plan_arena(segment.buffers, true);
  return std::move(segment);
}

Binder::State& Binder::state(int slot) {
  State& state = states_[slot];
  if (state.fact != nullptr) return state;
  const Value& value = *schedule_.values[slot];
  state.fact = &value.fact;
  if (value.producer == nullptr && value.constant()) return state;
  const auto& [tensor, known] = slots_[slot];
  state.guard = static_cast<int>(segment_.guards.size());
  segment_.guards.push_back({slot, tensor.dtype, tensor.shape, {}});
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
  if (!contents) contents = slots_[slot].tensor.clone();
  // The guards may move while a rule still holds this.
  return &(state(slot).bound.constant = contents);
}

// Returns false if the node must wait for results of this segment.
bool Binder::bind_node(bool first) {
  std::vector<const Fact*> inputs;
  for (const int slot : entry_->inputs) {
    if (slot >= 0 && state(slot).pending) return false;
    inputs.push_back(slot >= 0 ? state(slot).fact : nullptr);
  }
  Inference rule(node(), std::move(inputs), [&](size_t i) { return peek(entry_->inputs[i]); });
  std::vector<Fact>& facts = rule.run();
  const auto concrete = [](const Fact& fact) {
    return fact.shape && std::ranges::all_of(*fact.shape, &Dim::is_constant);
  };
  const bool settled = std::ranges::all_of(facts, concrete);
  if (rule.lacked_contents() && !first && (!settled || node().op->view != nullptr)) return false;

  bool computed = true;
  bool empty = settled;
  for (size_t i = 0; i < facts.size(); ++i) {
    State& output = states_[defined_.emplace_back(entry_->outputs[i])];
    output.bound = facts[i];
    output.fact = &output.bound;
    output.pending = !concrete(facts[i]);
    computed = computed && facts[i].constant;
    empty = empty && product(*facts[i].shape) == 0;
  }
  if (computed) return true;
  if (empty) {
    for (size_t i = 0; i < facts.size(); ++i) output(i);
  } else if (node().op->view != nullptr) {
    bind_views(rule);
  } else if (!settled || !backend_.bind(*this)) {
    bind_portable();
  }
  return true;
}

void Binder::bind_views(Inference& rule) {
  for (size_t i = 0; i < entry_->outputs.size(); ++i) {
    require(!state(entry_->outputs[i]).pending, "the shape of its result cannot be determined");
    View source = view_of(entry_->inputs[0]);
    Layout layout = static_cast<const Layout&>(source);
    if (!node().op->view(rule, i, layout)) {
      source = backend_.device() != nullptr ? rearranged(source) : dense_input(0);
      layout = static_cast<const Layout&>(source);
      node().op->view(rule, i, layout);
    }
    set_output(i, source.with(std::move(layout)));
  }
}

void Binder::bind_portable() {
  if (node().op->kernel == nullptr) unsupported("it has no kernel for these operands");
  Launch launch{.kernel = "portable"};
  // Tensors that lack only their addresses. Those without an operand have no address to get.
  std::vector<Tensor> inputs(entry_->inputs.size());
  std::vector<Tensor> outputs(entry_->outputs.size());
  std::vector<int> late_slots;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!has(i) || in(i).dtype == DType::Undefined) continue;
    const View& view = launch.reads.emplace_back(dense_input(i));
    inputs[i] = {view.dtype, view.shape, nullptr, nullptr};
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool late = state(entry_->outputs[i]).pending;
    late_slots.push_back(late ? entry_->outputs[i] : -1);
    outputs[i].dtype = out(i).dtype;
    if (!late) outputs[i].shape = launch.writes.emplace_back(output(i)).shape;
  }
  launch.run = [&node = node(), inputs = std::move(inputs), outputs = std::move(outputs),
                late_slots = std::move(late_slots)](const Frame& frame) {
    std::vector<Tensor> reads = inputs;
    std::vector<Tensor> writes = outputs;
    void* const* address = frame.operands;
    for (Tensor& tensor : reads) tensor.data = tensor ? *address++ : nullptr;
    for (size_t i = 0; i < writes.size(); ++i)
      writes[i].data = late_slots[i] < 0 ? *address++ : nullptr;
    writes = Call(node, std::move(reads), std::move(writes), frame.run_body).run();
    for (size_t i = 0; i < writes.size(); ++i) {
      if (late_slots[i] < 0) continue;
      frame.slots[late_slots[i]] = {writes[i].data != nullptr ? std::move(writes[i]) : Tensor{}};
    }
  };
  emit(std::move(launch));
}

void Binder::export_live_values() {
  const auto expires = [&](int slot) { return schedule_.last_use[slot] < segment_.end; };
  for (const Segment::Guard& guard : segment_.guards) {
    if (expires(guard.slot)) segment_.expired.push_back(guard.slot);
  }
  for (const int slot : defined_) {
    if (expires(slot) || state(slot).pending) continue;
    entry_ = &schedule_.entries[segment_.end - 1];
    const View view = moved(rearranged(view_of(slot)), false);
    Buffer& buffer = segment_.buffers[view.buffer];
    if (buffer.home == Buffer::Home::Arena) buffer.home = Buffer::Home::Heap;
    segment_.exports.push_back({slot, view, static_cast<bool>(state(slot).fact->constant)});
  }
}

View Binder::add_buffer(Buffer buffer, Layout layout) {
  buffer.count = layout.count();
  View view{std::move(layout), buffer.dtype, static_cast<int>(segment_.buffers.size()), 0};
  segment_.buffers.push_back(std::move(buffer));
  return view;
}

View Binder::view_of(int slot) {
  State& value = state(slot);
  if (value.view) return value.view;
  if (value.fact->constant) return value.view = constant(value.fact->constant);
  const Tensor& tensor = slots_[slot].tensor;
  return value.view = add_buffer({.home = Buffer::Home::Slot, .dtype = tensor.dtype, .slot = slot},
                                 tensor.layout());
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
  return found != copies.end() ? dense(*found, order) : copies.emplace_back(dense(view, order));
}

View Binder::dense(const View& view, const Ints& order) {
  if (view.is_dense(order)) return view.with(Layout::dense(view.shape, order));
  View result = temporary(view.dtype, view.shape, order);
  copy(view, result);
  return result;
}

View Binder::output(size_t index, const Ints& order) {
  View view = temporary(out(index).dtype, output_shape(index), order);
  set_output(index, view);
  return view;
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
  const int now = static_cast<int>(segment_.steps.size());
  Step step{.node = &node(),
            .kernel = launch.kernel,
            .flops = launch.flops,
            .recordable = launch.recordable,
            .run = std::move(launch.run)};
  const auto touch = [&](int index) {
    Buffer& buffer = segment_.buffers[index];
    if (buffer.first < 0) buffer.first = now;
    buffer.last = now;
    return buffer.count;
  };
  step.operands.reserve(launch.reads.size() + launch.writes.size());
  for (const auto* views : {&launch.reads, &launch.writes}) {
    for (const View& view : *views) {
      const auto size = static_cast<int64_t>(size_of(view.dtype));
      step.operands.push_back({view.buffer, view.start * size});
      if (view) step.traffic += std::min(touch(view.buffer), view.count()) * size;
    }
  }
  if (launch.workspace > 0) {
    const int64_t bytes = round_up(static_cast<int64_t>(launch.workspace), kAlignment);
    step.workspace_bytes = bytes;
    step.workspace = temporary(DType::UInt8, {ThreadLimit::current(), bytes}).buffer;
    touch(step.workspace);
  }
  for (const size_t read : launch.overwritable) {
    Buffer& target = segment_.buffers[launch.writes[0].buffer];
    const int donor = launch.reads[read].buffer;
    if (target.first == now && may_overwrite(launch, donor)) target.donors.push_back(donor);
  }
  segment_.steps.push_back(std::move(step));
}

}  // namespace graphkiln
