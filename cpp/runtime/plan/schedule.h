#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "graph/graph.h"
#include "runtime/plan/caches.h"

namespace graphkiln {

// What a program is for. Inputs and outputs are given by their positions in the graph's lists.
struct RequestedOutputs {
  std::optional<std::vector<size_t>> outputs;    // all of them by default
  std::vector<std::pair<size_t, size_t>> state;  // an output, and the input that it feeds next
  std::vector<size_t> resident;                  // outputs that may stay on a device, as state does

  bool operator==(const RequestedOutputs&) const = default;
};

// The nodes that the requested outputs need, in running order, with their values numbered as slots.
struct Schedule {
  struct Entry {
    const Node* node;
    std::vector<int> inputs, outputs;  // -1 for an input that is left out
    bool in_place = false;             // it extends a cache that is state, or takes a window on one
  };
  // Where a value lies in the result of a Concat that reads it.
  struct Part {
    int whole;
    size_t axis;
    int64_t offset, length, total;
  };

  // An input that an output feeds.
  struct State {
    size_t output, input;
    std::optional<Cache> cache;
    std::vector<size_t> probes;  // the places among `outputs` of the cache's `probes_of`
  };

  explicit Schedule(const Graph& graph, const RequestedOutputs& requested = {});

  std::vector<Entry> entries;
  std::vector<const Value*> values;
  std::vector<size_t> last_use;         // per slot; past the last entry for graph outputs
  std::vector<int> inputs, outputs;     // -1 for an output that is not requested; probes come last
  std::vector<bool> resident;           // per output: it may stay on a device
  std::unordered_map<int, bool> stays;  // the same by slot, for those that are outputs
  bool writes_caches = false;           // in place or not
  std::vector<State> state;
  std::unordered_map<int, Part> parts;
  // State that its only reader may overwrite: a user's operator, or a cache's update. Nothing else
  // may share its memory.
  std::unordered_set<int> consumed;
};

}  // namespace graphkiln
