#pragma once

#include "base/flat_map.h"
#include "graph/graph.h"

namespace graphkiln {

// Finds nodes that repeat an earlier one, and small constants that equal an earlier one.
class CommonSubexpressions {
 public:
  // Returns whether it replaced the node.
  bool merge(Graph& graph, Node& node);

 private:
  void share_constants(Graph& graph, Node& node);

  FlatMap<size_t, Node*> nodes_;       // by hash, or by the next that is free
  FlatMap<size_t, Value*> constants_;  // by hash
};

}  // namespace graphkiln
