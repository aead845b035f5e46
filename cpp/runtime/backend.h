#pragma once

#include "graph/graph.h"
#include "runtime/bind/binder.h"
#include "runtime/device.h"

namespace graphkiln {

// What a backend adds to the one planner and executor. The base class adds nothing, and so runs
// every node on its portable kernel.
class Backend {
 public:
  virtual ~Backend() = default;

  // Makes nodes that it hopes to keep whole, if the graph is being optimized.
  virtual void fuse(Graph&) const {}

  // Whether it has a kernel for a node that would otherwise be decomposed.
  virtual bool keeps_whole(const Node&) const { return false; }

  // Rewrites a simplified graph and its bodies into fused nodes with packed weights.
  virtual void lower(Graph&) const {}

  // Emits the steps of one node for concrete shapes. Returns false to leave it to the portable
  // kernel.
  virtual bool bind(Binder&) const { return false; }

  // Whether a Concat may keep its inputs' layout, and have them computed in their places.
  virtual bool concatenates_in_place() const { return false; }

  // Null if its kernels work in the host's memory.
  virtual const Device* device() const { return nullptr; }
};

// Decomposes what the backend does not keep whole, and lowers the graph.
void lower_for(const Backend& backend, Graph& graph, bool optimize);

}  // namespace graphkiln
