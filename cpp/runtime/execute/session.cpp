#include "runtime/execute/session.h"

#include <algorithm>

#include "ops/attention/cache_update.h"
#include "runtime/memory/undo_log.h"

namespace graphkiln {
namespace {

// `before` is what the cache had seen ahead of the run, unless it was fed.
int64_t positions_seen(const Schedule::State& state, const std::vector<Slot>& results,
                       std::optional<int64_t> before) {
  if (!state.cache) return 0;
  const auto size = [&](size_t result) { return results[result].tensor.shape[state.cache->axis]; };
  if (state.probes.empty()) return size(state.output);
  if (state.probes.size() == 1) return results[state.probes[0]].copy().to_int();
  return size(state.probes[1]) + (before ? *before - size(state.probes[0]) : 0);
}

// Notes that a cache's spare positions may have been written.
void spoil(Slot& slot) {
  if (!slot.capacity.empty() && Device::of(slot.tensor) != nullptr) slot.capacity.stale = true;
}

bool is_fixed(const ValueInfo& info, size_t axis) {
  return info.shape && (*info.shape)[axis].size >= 0;
}

}  // namespace

Session::Session(const Model& model, std::vector<std::pair<size_t, size_t>> state,
                 std::vector<size_t> resident)
    : model_(model),
      leaves_on_device_(!resident.empty()),
      program_(model.program_for({.state = std::move(state), .resident = std::move(resident)})),
      state_(model.signature().inputs.size()),
      lengths_(program_->schedule().state.size()) {}

std::vector<Shape> Session::initial_shapes() const {
  std::vector<Shape> shapes;
  for (const Schedule::State& state : program_->schedule().state) {
    Shape& shape = shapes.emplace_back();
    const Fact& present = model_.graph().outputs()[state.output]->fact;
    for (const Dim& dim : present.shape.value_or(Dims{}))
      shape.push_back(dim.is_constant() ? dim.value() : -1);
    if (!state.cache || state.cache->update->type == "TensorScatter") continue;
    shape.resize(model_.graph().inputs[state.input]->fact.shape->size(), -1);
    shape[state.cache->axis] = 0;
  }
  return shapes;
}

std::vector<Tensor> Session::run(std::vector<Tensor> inputs, const RunOptions& options) {
  const std::scoped_lock lock(mutex_);
  expect_idle();
  running_ = true;
  const std::unique_ptr<bool, void (*)(bool*)> ends(&running_, [](bool* flag) { *flag = false; });
  const Model::Scope scope{model_};
  std::vector<Slot> slots = state_;
  std::vector<bool> is_fed(slots.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    is_fed.at(i) = static_cast<bool>(inputs[i]);
    if (is_fed[i]) slots[i] = {std::move(inputs[i])};
  }
  const Schedule& schedule = program_->schedule();
  for (size_t i = 0; !schedule.consumed.empty() && i < slots.size(); ++i) {
    // The session's own tensor is held twice here: by the state and by the slot.
    Tensor& tensor = slots[i].tensor;
    const bool is_own = tensor.owner == state_[i].tensor.owner && tensor.owner.use_count() == 2;
    if (is_own || !schedule.consumed.contains(schedule.inputs[i])) continue;
    if (!tensor) tensor = model_.signature().defaults[i];
    if (Device::of(tensor) != nullptr) {
      slots[i] = {model_.exclusive_on_device(slots[i])};
    } else if (tensor) {
      slots[i] = {slots[i].copy()};
    }
  }
  if (model_.device() != nullptr) std::ranges::for_each(state_, spoil);  // in case the run fails
  UndoLog undo;
  std::vector<Slot> results = model_.execute(*program_, slots, options, undo, {});
  std::vector<Slot> next(state_.size());
  Ints lengths = lengths_;
  for (size_t i = 0; i < lengths.size(); ++i) {
    const Schedule::State& state = schedule.state[i];
    const bool goes_on = state_[state.input].tensor && !is_fed[state.input];
    lengths[i] = positions_seen(state, results, goes_on ? std::optional(lengths[i]) : std::nullopt);
    Slot& slot = next[state.input] = std::exchange(results[state.output], {});
    slot.known = false;
    if (Device::is_lent(slot.tensor)) {
      slot = {model_.exclusive_on_device(slot)};
    } else if (Device::of(slot.tensor) == nullptr && !slot.tensor.owner) {
      slot.tensor = slot.tensor.clone();
    }
  }
  results.resize(model_.signature().outputs.size());
  std::vector<Tensor> outputs = model_.handed_over(std::move(results), leaves_on_device_);
  undo.commit();
  state_ = std::move(next);
  lengths_ = std::move(lengths);
  return outputs;
}

std::vector<Tensor> Session::state() const {
  const std::scoped_lock lock(mutex_);
  expect_state();
  return model_.handed_over(state_);
}

int64_t Session::length() const {
  const std::scoped_lock lock(mutex_);
  expect_state();
  return lengths_.empty() ? 0 : std::ranges::max(lengths_);
}

void Session::check_truncation(size_t index, int64_t length) const {
  const Schedule::State& state = program_->schedule().state[index];
  const ValueInfo& info = model_.signature().inputs[state.input];
  const auto refuse = [&](const auto&... parts) {
    raise(Fault::Input, cat("cannot truncate to ", length, ": the state ", quote(info.name),
                            parts..., "; call reset() and run the first positions again"));
  };
  if (!state.cache) refuse(" is not a cache with an entry per position");
  const size_t axis = state.cache->axis;
  const std::string& update = state.cache->update->type;
  if (update == "TensorScatter" || (update != caches::kUpdate && is_fixed(info, axis)))
    refuse(" has a fixed size");
  if (lengths_[index] > state_[state.input].tensor.shape[axis])
    refuse(" is a window that has dropped its oldest positions");
  if (lengths_[index] != this->length())
    refuse(" has ", lengths_[index], " positions, and another has ", this->length());
}

void Session::truncate(int64_t length) {
  const std::scoped_lock lock(mutex_);
  expect_idle();
  const int64_t present = this->length();
  if (length < 0 || length > present)
    raise(Fault::Input, cat("cannot truncate to ", length, ": the session's length is ", present));
  const std::vector<Schedule::State>& states = program_->schedule().state;
  if (states.empty() || !state_[states[0].input].tensor || (length == present && present > 0))
    return;
  for (size_t i = 0; i < states.size(); ++i) check_truncation(i, length);
  std::vector<Slot> next(state_.size());
  for (const Schedule::State& state : states) {
    const Slot& old = state_[state.input];
    // Later runs write where the forgotten positions were, so the memory must be its own.
    Slot& slot = next[state.input] = old.tensor.owner.use_count() == 1 ? old : Slot{old.copy()};
    // An update is told where to write, so a cache whose length matters may keep it.
    const Node& update = *state.cache->update;
    if (is_fixed(model_.signature().inputs[state.input], state.cache->axis) ||
        (update.type == caches::kUpdate && update.input(caches::Ends) != nullptr))
      continue;
    if (slot.capacity.empty()) slot.capacity = {slot.tensor.shape};
    slot.tensor.shape[state.cache->axis] = length;
    spoil(slot);
  }
  state_ = std::move(next);
  std::ranges::fill(lengths_, length);
}

void Session::reset() {
  const std::scoped_lock lock(mutex_);
  std::ranges::fill(lengths_, 0);
  std::ranges::fill(state_, Slot{});
  is_lost_ = false;
}

void Session::lose_state() {
  abandon(state_, lengths_, running_);
  lengths_.resize(program_->schedule().state.size());
  state_.resize(program_->schedule().inputs.size());
  is_lost_ = true;
}

void Session::expect_idle() const {
  expect_state();
  if (running_) raise(Fault::Input, "the session is in the middle of a run");
}

void Session::expect_state() const {
  if (!is_lost_) return;
  raise(Fault::Input,
        "the process forked while another thread ran this session; call reset() to start over");
}

}  // namespace graphkiln
