#include "runtime/bind/rebinder.h"

#include <algorithm>

#include "base/system/run_context.h"
#include "ops/core/op.h"
#include "runtime/backend.h"
#include "runtime/memory/planner.h"

namespace graphkiln {
namespace {

// How far back to look for an equal form or a twin. It keeps odd graphs from taking long.
constexpr size_t kMostCandidates = 16, kMostFresh = 128;

bool is_small(const Tensor& constant) { return constant.count() <= Fact::kMostElements; }

// Of a scalar, only its view's type tells whether it has a view yet.
bool same_form(const auto& a, const auto& b) {
  const Tensor& x = a.fact.constant;
  const Tensor& y = b.fact.constant;
  return a.fact.dtype == b.fact.dtype && a.fact.item == b.fact.item &&
         a.fact.shape == b.fact.shape && a.fact.elements == b.fact.elements &&
         a.view.dtype == b.view.dtype && a.view.strides == b.view.strides &&
         a.view.start == b.view.start && a.capacity == b.capacity && x.dtype == y.dtype &&
         (x.data == y.data || (is_small(x) && identical(x, y)));
}

size_t mix(size_t hash, size_t value) { return (hash ^ value) * 0x100000001b3; }

size_t hash_of(const Fact& fact, const View& view) {
  size_t hash = mix(static_cast<size_t>(fact.dtype), view.start);
  for (const auto* dims : {&fact.shape, &fact.elements}) {
    for (size_t i = 0; *dims && i < (*dims)->size(); ++i) hash = mix(hash, (**dims)[i].value());
  }
  for (const int64_t stride : view.strides) hash = mix(hash, stride);
  const Tensor& constant = fact.constant;
  if (!constant || !is_plain(constant.dtype)) return hash;
  if (!is_small(constant)) return mix(hash, std::hash<void*>()(constant.data));
  return mix(hash, std::hash<std::string_view>()(
                       {static_cast<const char*>(constant.data), constant.bytes()}));
}

// The latest of `candidates` that is `equal`; else `fresh`, which joins them.
template <class T>
T intern(std::vector<T>& candidates, T fresh, const auto& equal) {
  const auto end = candidates.rbegin() + std::min(candidates.size(), kMostCandidates);
  const auto found = std::find_if(candidates.rbegin(), end, equal);
  return found != end ? *found : candidates.emplace_back(std::move(fresh));
}

}  // namespace

Rebinder::Rebinder(const Schedule& schedule, size_t begin, std::span<const Slot> slots,
                   const Backend& backend, size_t margin)
    : binder_(schedule, slots, backend), begin_(begin) {
  binder_.bind_from(begin, margin);
}

std::span<const int> Rebinder::inputs(const Task& task) const {
  return std::span(operands_).subspan(task.inputs, task.outputs - task.inputs);
}

std::span<const int> Rebinder::outputs(const Task& task) const {
  return std::span(operands_).subspan(task.outputs, task.end - task.outputs);
}

// Lays the graph out flat, since the caches are cold whenever `follow` runs, and finds the twins.
void Rebinder::index() {
  std::unordered_map<int, int> numbers{{-1, 0}};
  std::unordered_map<size_t, std::vector<FormPtr>> forms;
  items_.resize(1);  // stands for inputs that are left out
  const auto item_of = [&](int slot) {
    const auto [entry, is_new] = numbers.try_emplace(slot, items_.size());
    if (!is_new) return entry->second;
    Binder::State& state = binder_.state(slot);
    const auto form = std::make_shared<const Form>(Form{*state.fact, state.view, state.capacity});
    items_.push_back(
        {.form = intern(forms[hash_of(form->fact, form->view)], form,
                        [&](const FormPtr& other) { return same_form(*form, *other); }),
         .state = &state,
         .buffer = state.view.buffer,
         .owns_buffer = state.view && segment().buffers[state.view.buffer].slot == slot});
    return entry->second;
  };
  for (const Segment::Guard& guard : segment().guards) guard_items_.push_back(item_of(guard.slot));

  std::unordered_map<size_t, std::vector<size_t>> similar;
  for (size_t next = begin_; next < segment().end; ++next) {
    const Schedule::Entry& entry = binder_.schedule_.entries[next];
    const auto add = [&](const std::vector<int>& slots) {
      for (const int slot : slots) operands_.push_back(item_of(slot));
      return static_cast<uint32_t>(operands_.size());
    };
    const size_t task = tasks_.size();
    tasks_.push_back({add({}), add(entry.inputs), add(entry.outputs)});
    size_t hash = std::hash<const Op*>()(entry.node->op);
    std::vector<int> buffers;
    for (const int input : inputs(tasks_[task])) {
      Item& item = items_[input];
      hash = mix(hash, std::hash<FormPtr>()(item.form));
      if (item.buffer < 0) continue;
      buffers.push_back(item.buffer);
      item.shares_copy |= binder_.records_[task].unique && !item.state->copies.empty();
    }
    // What a node may overwrite depends on whether its operands share a buffer.
    std::ranges::sort(buffers);
    if (binder_.records_[task].unique || std::ranges::adjacent_find(buffers) != buffers.end() ||
        (entry.node->op->flags & Random) != 0 || entry.node->op->enter != nullptr)
      continue;
    const size_t twin =
        intern(similar[hash], task, [&](size_t other) { return are_twins(other, task); });
    if (twin != task) tasks_[task].twin = static_cast<int>(twin);
  }
  for (const Segment::Export& value : segment().exports)
    export_items_.push_back(item_of(value.slot));
}

bool Rebinder::are_twins(size_t a, size_t b) {
  const Schedule::Entry& x = binder_.schedule_.entries[begin_ + a];
  const Schedule::Entry& y = binder_.schedule_.entries[begin_ + b];
  const auto form = [&](int item) { return items_[item].form.get(); };
  const auto same_step = [](const Step& s, const Step& t) {
    return s.kernel == t.kernel && s.operands.size() == t.operands.size();
  };
  return x.node->op == y.node->op && x.in_place == y.in_place &&
         x.node->prepared == y.node->prepared && x.node->attributes == y.node->attributes &&
         std::ranges::equal(inputs(tasks_[a]), inputs(tasks_[b]), {}, form, form) &&
         std::ranges::equal(outputs(tasks_[a]), outputs(tasks_[b]), {}, form, form) &&
         std::ranges::equal(binder_.steps_of(a), binder_.steps_of(b), same_step) &&
         binder_.buffers_of(a).size() == binder_.buffers_of(b).size();
}

bool Rebinder::follow(std::span<const Slot> slots) {
  if (items_.empty()) index();
  Segment& segment = binder_.segment_;
  binder_.slots_ = slots;
  resized_.clear();
  fresh_.clear();
  try {
    follow_guards(slots);
    for (size_t task = 0; task < tasks_.size(); ++task) follow_node(task);
    for (size_t i = 0; i < export_items_.size(); ++i) follow_export(i);
  } catch (const Binder::Diverged&) {
    return false;
  } catch (const Error&) {
    return false;  // binding from the start will report it
  }
  for (Item& item : items_) item.changed = false;

  // A buffer that outgrows its place gets room to spare, unless every byte counts.
  const bool tight = run_context().budget != nullptr;
  std::array<bool, 2> replan{};  // the host's arena, and the device's
  for (const int index : resized_) {
    Buffer& buffer = segment.buffers[index];
    const size_t bytes = buffer.bytes();
    if (bytes <= buffer.reserved && bytes >= (tight ? buffer.reserved : buffer.reserved / 2)) {
      // Margins are drawn around the first of the buffers that share a place.
      replan[0] |= segment.margin > 0;
      continue;
    }
    buffer.reserved = tight || bytes < buffer.reserved ? bytes : bytes + bytes / 4;
    replan[buffer.on_device] = true;
  }
  if (replan[0]) segment.arena_bytes = plan_arena(segment.buffers, false, segment.margin);
  if (replan[1]) segment.device_arena_bytes = plan_arena(segment.buffers, true);
  return true;
}

void Rebinder::follow_guards(std::span<const Slot> slots) {
  FormPtr last;
  for (size_t i = 0; i < guard_items_.size(); ++i) {
    Segment::Guard& guard = binder_.segment_.guards[i];
    const Slot& slot = slots[guard.slot];
    if (guard.admits(slot)) continue;
    const Tensor& tensor = slot.tensor;
    if (tensor.dtype != guard.dtype || !is_plain(tensor.dtype) ||
        (Device::of(tensor) != nullptr) != guard.on_device)
      throw Binder::Diverged{};
    guard.shape = tensor.shape;
    guard.capacity = slot.capacity;
    if (guard.contents) guard.contents = slot.copy();
    Item& item = items_[guard_items_[i]];
    if (guard.contents && !slot.capacity.empty()) throw Binder::Diverged{};
    if (!last || guard.contents || last->fact.constant || last->fact.dtype != tensor.dtype ||
        last->view.shape != tensor.shape || last->capacity != slot.capacity) {
      last = shared({guard.contents ? Fact::of(guard.contents)
                                    : Fact{.dtype = tensor.dtype, .shape = to_dims(tensor.shape)},
                     {slot.layout(), tensor.dtype},
                     slot.capacity});
    }
    assign(item, last);
  }
}

void Rebinder::follow_node(size_t task) {
  const Task& node = tasks_[task];
  if (std::ranges::none_of(inputs(node), [&](int item) { return items_[item].changed; })) return;
  const auto form = [&](int item) { return items_[item].form.get(); };
  if (node.twin >= 0 &&
      std::ranges::none_of(inputs(node), [&](int item) { return items_[item].shares_copy; }) &&
      std::ranges::equal(inputs(node), inputs(tasks_[node.twin]), {}, form, form))
    return copy_twin(node.twin, task);

  for (const int input : inputs(node)) {
    Item& item = items_[input];
    refresh(item, task);
    item.changed |= item.shares_copy;  // this node may now lay the copy out in another way
  }
  binder_.entry_ = &binder_.schedule_.entries[begin_ + task];
  const auto pending = [&] {
    return std::ranges::count_if(outputs(node), [&](int i) { return items_[i].state->pending; });
  };
  const auto were_pending = pending();
  for (const int output : outputs(node)) items_[output].state->view = {};
  binder_.patch(task, [&] { return binder_.bind_node(task == 0) && pending() == were_pending; });
  resize_buffers(task);
  for (const int output : outputs(node)) {
    Item& item = items_[output];
    Binder::State& state = *item.state;
    const Tensor& constant = state.fact->constant;
    if (item.owns_buffer && constant && !state.view)
      state.view = {constant.layout(), constant.dtype, item.buffer};
    const Fact& before = item.form->fact;
    if (state.view.buffer != item.buffer || constant.dtype != before.constant.dtype ||
        state.fact->dtype != before.dtype)
      throw Binder::Diverged{};
    Form fresh{*state.fact, state.view, state.capacity};
    if (!same_form(fresh, *item.form)) assign(item, shared(std::move(fresh)));
    if (std::exchange(item.stale, false)) state.copies.clear();
  }
}

void Rebinder::copy_twin(size_t from, size_t to) {
  std::vector<Buffer>& buffers = binder_.segment_.buffers;
  const std::span<const int> made = binder_.buffers_of(to);
  for (size_t i = 0; i < made.size(); ++i) {
    const Buffer& source = buffers[binder_.buffers_of(from)[i]];
    Buffer& target = buffers[made[i]];
    target.count = source.count;
    if ((source.slot < 0) != (target.slot < 0)) throw Binder::Diverged{};
    if (source.slot >= 0) target.home = source.home;  // whether a cache stays where it is
    if (source.home == Buffer::Home::Constant) target.constant = source.constant;
  }
  resize_buffers(to);
  const Step* source = binder_.steps_of(from).data();
  for (Step& step : binder_.steps_of(to)) {
    for (size_t i = 0; i < step.operands.size(); ++i)
      step.operands[i].byte_offset = source->operands[i].byte_offset;
    step.workspace_bytes = source->workspace_bytes;
    step.signature = source->signature;
    step.flops = source->flops;
    step.traffic = source->traffic;
    step.run = source++->run;
  }
  const int* twin = outputs(tasks_[from]).data();
  for (const int output : outputs(tasks_[to])) {
    const FormPtr& form = items_[*twin++].form;
    if (form != items_[output].form) assign(items_[output], form);
  }
}

void Rebinder::follow_export(size_t index) {
  Item& item = items_[export_items_[index]];
  if (!item.changed) return;
  Segment::Export& exported = binder_.segment_.exports[index];
  const size_t record = tasks_.size() + index;
  const Form& form = *item.form;
  if (exported.view.buffer == item.buffer && (!form.capacity.empty() || form.view.is_dense())) {
    exported.view.shape = form.view.shape;
    exported.view.start = form.view.start;
    exported.capacity = form.capacity;
    return;
  }
  refresh(item, record);
  binder_.patch(record, [&] {
    const int buffer = exported.view.buffer;
    exported = binder_.export_value(exported.slot);
    return exported.view.buffer == buffer;
  });
  resize_buffers(record);
}

// Equal forms share one address, by which twins know that their operands are still equal.
Rebinder::FormPtr Rebinder::shared(Form form) {
  const size_t hash = hash_of(form.fact, form.view);
  for (const auto& [other_hash, other] : fresh_) {
    if (other_hash == hash && same_form(form, *other)) return other;
  }
  if (fresh_.size() == kMostFresh) fresh_.clear();
  return fresh_.emplace_back(hash, std::make_shared<const Form>(std::move(form))).second;
}

void Rebinder::assign(Item& item, FormPtr form) {
  item.form = std::move(form);
  item.changed = item.stale = true;
  if (!item.owns_buffer) return;
  Buffer& buffer = binder_.segment_.buffers[item.buffer];
  buffer.count = item.form->view.count();
  if (buffer.home == Buffer::Home::Constant) buffer.constant = item.form->fact.constant;
}

// Brings the binder's own knowledge of a value up to date, for a record that reads it.
void Rebinder::refresh(Item& item, size_t record) {
  if (item.state == nullptr) return;
  Binder::State& state = *item.state;
  const std::span<const int> made = binder_.buffers_of(record);
  std::erase_if(state.copies, [&](const View& copy) {
    return item.stale || (!made.empty() && copy.buffer >= made[0]);
  });
  if (!std::exchange(item.stale, false)) return;
  state.bound = item.form->fact;
  state.view = item.form->view;
  state.view.buffer = item.buffer;
  state.capacity = item.form->capacity;
}

void Rebinder::resize_buffers(size_t record) {
  for (const int index : binder_.buffers_of(record)) {
    if (segment().buffers[index].home == Buffer::Home::Arena) resized_.push_back(index);
  }
}

}  // namespace graphkiln
