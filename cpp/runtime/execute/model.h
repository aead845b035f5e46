#pragma once

#include <list>

#include "base/system/budget.h"
#include "base/system/thread_pool.h"
#include "onnx/import.h"
#include "runtime/execute/program.h"

namespace graphkiln {

// A loaded model: checks what a caller gives it, runs, and hands over results that the caller owns.
class Model {
 public:
  // Takes a graph that `backend` has lowered.
  Model(Imported lowered, std::shared_ptr<const Backend> backend, int threads);

  const Signature& signature() const { return signature_; }
  const Graph& graph() const { return *graph_; }
  int threads() const { return threads_; }
  // Null if it runs on the host.
  const Device* device() const { return setting_.backend->device(); }

  // One tensor per input of the signature; an absent one takes its default. An output is absent
  // from the results if it is not requested, or if it has a destination to be written to. If
  // any is requested as resident, all tensors that the device can hold are left there.
  std::vector<Tensor> run(std::vector<Tensor> inputs, const RunOptions& options = {},
                          RequestedOutputs requested = {},
                          std::span<const Tensor> destinations = {}) const;
  // Gives back to the system what it keeps between runs, but for its weights.
  void trim() const;

 private:
  friend class Session;

  // Puts the calling thread under the model's limits.
  struct Scope {
    const Model& model;
    ThreadTeam team{model.threads_};
    ContextScope budget{&RunContext::budget, model.budget_.get()};
  };

  std::shared_ptr<const Program> program_for(const RequestedOutputs& requested) const;
  std::vector<Slot> execute(const Program& program, std::vector<Slot>& inputs, RunOptions options,
                            UndoLog& undo, std::span<const Tensor> destinations) const;
  // Dense tensors that nothing else refers to, on the host or else complete on the device.
  std::vector<Tensor> handed_over(std::vector<Slot> values, bool on_device = false) const;
  Tensor exclusive_on_device(Slot value) const;

  Signature signature_;
  int threads_;
  std::shared_ptr<Graph> graph_;
  std::shared_ptr<Budget> budget_ = Budget::retain();
  Program::Setting setting_;
  Program program_;

  // For other goals, the most recently used first.
  mutable std::list<std::pair<RequestedOutputs, std::shared_ptr<const Program>>> variants_;
  mutable Mutex mutex_{[this] { abandon(variants_); }};
};

}  // namespace graphkiln
