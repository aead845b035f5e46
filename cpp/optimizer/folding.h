#pragma once

#include "base/flat_map.h"
#include "graph/graph.h"

// Rewrites that apply to any operator. Each returns whether it replaced the node.
namespace graphkiln {

class Inference;

// Infers a node's facts afresh, and puts constants in place of results that can be computed now.
class Folder {
 public:
  // The constants that `graph` starts with decide how many more there may be.
  explicit Folder(const Graph& graph);
  bool fold(Graph& graph, Node& node);

 private:
  void compute(Inference& rule, std::vector<Fact>& facts);

  int64_t spare_elements_;
};

// Puts the branch that an If always takes in its place.
bool inline_taken_branch(Graph& graph, Node& node);

// Finds nodes that repeat an earlier one, and small constants that equal an earlier one.
class Repeats {
 public:
  bool merge(Graph& graph, Node& node);

 private:
  void share_constants(Graph& graph, Node& node);

  FlatMap<size_t, Node*> nodes_;       // by hash, or by the next that is free
  FlatMap<size_t, Value*> constants_;  // by hash
};

}  // namespace graphkiln
