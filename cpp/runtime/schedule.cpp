#include "runtime/schedule.h"

#include <unordered_map>

namespace graphkiln {

Schedule::Schedule(const Graph& graph) {
  std::unordered_map<const Value*, int> slots;
  const auto use = [&](const Values& used) {
    std::vector<int> numbers;
    for (const Value* value : used) {
      if (value == nullptr) {
        numbers.push_back(-1);
        continue;
      }
      const auto [entry, is_new] = slots.emplace(value, values.size());
      if (is_new) values.push_back(value);
      last_use.resize(values.size());
      last_use[entry->second] = entries.size();
      numbers.push_back(entry->second);
    }
    return numbers;
  };
  inputs = use(graph.inputs);
  for (const Node& node : graph.nodes)
    entries.push_back({&node, use(node.inputs), use(node.outputs)});
  outputs = use(graph.outputs());
}

}  // namespace graphkiln
