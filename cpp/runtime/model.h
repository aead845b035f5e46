#pragma once

#include "onnx/import.h"
#include "runtime/program.h"

namespace graphkiln {

// A loaded model: checks what a caller gives it, runs, and hands over results that the caller owns.
class Model {
 public:
  // Takes a graph that `backend` has lowered.
  Model(Imported lowered, std::shared_ptr<const Backend> backend, int threads);

  const Signature& signature() const { return signature_; }
  const Graph& graph() const { return *graph_; }
  int threads() const { return threads_; }

  // One tensor per input of the signature; an absent one takes its default.
  std::vector<Tensor> run(std::vector<Tensor> inputs, const RunOptions& options = {}) const;

 private:
  Signature signature_;
  int threads_;
  std::shared_ptr<Graph> graph_;
  Program program_;
};

}  // namespace graphkiln
