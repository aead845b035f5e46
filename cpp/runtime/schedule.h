#pragma once

#include <vector>

#include "graph/graph.h"

namespace graphkiln {

// A graph's nodes in running order, with its values numbered as slots.
struct Schedule {
  struct Entry {
    const Node* node;
    std::vector<int> inputs, outputs;  // -1 for an input that is left out
  };

  explicit Schedule(const Graph& graph);

  std::vector<Entry> entries;
  std::vector<const Value*> values;
  std::vector<size_t> last_use;  // per slot; past the last entry for graph outputs
  std::vector<int> inputs, outputs;
};

}  // namespace graphkiln
