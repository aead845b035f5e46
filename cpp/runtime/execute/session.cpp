#include "runtime/execute/session.h"

namespace graphkiln {

Session::Session(const Model& model, std::vector<std::pair<size_t, size_t>> state)
    : model_(model),
      requested_{.state = std::move(state)},
      program_(model.program_for(requested_)),
      state_(model.signature().inputs.size()) {}

std::optional<size_t> Session::growing_axis(size_t input) const {
  const Schedule& schedule = program_->schedule();
  for (const Schedule::Entry& entry : schedule.entries) {
    if (!entry.appends || entry.inputs[0] != schedule.inputs.at(input)) continue;
    if (const auto& shape = entry.node->inputs[0]->fact.shape)
      return normalize_axis(entry.node->attributes.get<int64_t>("axis"), shape->size());
  }
  return std::nullopt;
}

std::vector<Tensor> Session::run(std::vector<Tensor> inputs, const RunOptions& options) {
  const std::scoped_lock lock(mutex_);
  expect_state();
  if (std::exchange(running_, true)) raise(Fault::Input, "the session is in the middle of a run");
  const std::unique_ptr<bool, void (*)(bool*)> ends(&running_, [](bool* flag) { *flag = false; });
  const Model::Scope scope{model_};
  std::vector<Slot> slots = state_;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]) slots.at(i) = {std::move(inputs[i])};
  }
  const Schedule& schedule = program_->schedule();
  for (size_t i = 0; !schedule.consumed.empty() && i < slots.size(); ++i) {
    // The session's own tensor is held twice here: by the state and by the slot.
    Tensor& tensor = slots[i].tensor;
    const bool is_own = tensor.owner == state_[i].tensor.owner && tensor.owner.use_count() == 2;
    if (is_own || !schedule.consumed.contains(schedule.inputs[i])) continue;
    if (!tensor) tensor = model_.signature().defaults[i];
    if (tensor) slots[i] = {slots[i].copy()};
  }
  std::vector<Slot> results = model_.execute(*program_, slots, options, {});
  std::vector<Slot> next(state_.size());
  for (const auto& [output, input] : requested_.state)
    next[input] = {results[output].tensor.retained(), false, results[output].capacity};
  for (const auto& [output, input] : requested_.state) results[output] = {};
  std::vector<Tensor> outputs = handed_over(std::move(results));
  state_ = std::move(next);
  return outputs;
}

std::vector<Tensor> Session::state() const {
  const std::scoped_lock lock(mutex_);
  expect_state();
  return handed_over(state_);
}

void Session::reset() {
  const std::scoped_lock lock(mutex_);
  std::ranges::fill(state_, Slot{});
  is_lost_ = false;
}

void Session::lose_state() {
  abandon(state_, running_);
  state_.resize(program_->schedule().inputs.size());
  is_lost_ = true;
}

void Session::expect_state() const {
  if (!is_lost_) return;
  raise(Fault::Input,
        "the process forked while another thread ran this session; call reset() to start over");
}

}  // namespace graphkiln
