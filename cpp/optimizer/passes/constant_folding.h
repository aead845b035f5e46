#pragma once

#include "graph/graph.h"

namespace graphkiln {

class Inference;

// Infers a node's facts afresh, and puts constants in place of results that can be computed now.
class Folder {
 public:
  // The constants that `graph` starts with decide how many more there may be.
  explicit Folder(const Graph& graph);
  // Returns whether it replaced the node.
  bool fold(Graph& graph, Node& node);

 private:
  void compute(Inference& rule, std::vector<Fact>& facts);

  int64_t spare_elements_;
};

}  // namespace graphkiln
