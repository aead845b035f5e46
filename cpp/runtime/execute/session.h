#pragma once

#include "runtime/execute/model.h"

namespace graphkiln {

// Runs of a model in which some outputs stay in the engine, as inputs of the next run.
class Session {
 public:
  // `state` and `resident` are as in `RequestedOutputs`. The model must outlive the session.
  Session(const Model& model, std::vector<std::pair<size_t, size_t>> state,
          std::vector<size_t> resident = {});

  const Model& model() const { return model_; }
  // What the graph says of the shape with which each state starts: zero along the axis of a cache,
  // and negative where it does not say. In the order of the constructor's pairs.
  std::vector<Shape> initial_shapes() const;

  // As `Model::run`, but an absent input takes its state, and outputs that are state are absent.
  // A run that fails leaves the state as it was.
  std::vector<Tensor> run(std::vector<Tensor> inputs, const RunOptions& options = {});
  // A copy of the state, per input of the model.
  std::vector<Tensor> state() const;
  // How many positions the caches have seen.
  int64_t length() const;
  // Forgets the positions from `length` on.
  void truncate(int64_t length);
  void reset();

 private:
  void lose_state();
  void expect_idle() const;
  void check_truncation(size_t index, int64_t length) const;
  void expect_state() const;

  const Model& model_;
  bool leaves_on_device_;
  std::shared_ptr<const Program> program_;
  bool running_ = false;     // a signal handler or a Python kernel may come back here
  bool is_lost_ = false;     // to a fork during another thread's run
  std::vector<Slot> state_;  // per input
  Ints lengths_;             // per state of the schedule: the positions that a cache has seen
  mutable Mutex mutex_{[this] { lose_state(); }};
};

}  // namespace graphkiln
