#include "onnx/node_order.h"

#include <algorithm>

#include "base/flat_map.h"

namespace graphkiln {
namespace {

constexpr size_t kNoNode = SIZE_MAX;

FlatMap<std::string_view, size_t> find_producers(const GraphProto& graph) {
  FlatMap<std::string_view, size_t> producers;
  for (const ValueInfo& input : graph.inputs) {
    require(producers.emplace(input.name, kNoNode).second, "two inputs are named ",
            quote(input.name));
  }
  for (const auto& initializer : graph.initializers) producers.emplace(initializer.first, kNoNode);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string_view name : graph.nodes[i].outputs) {
      if (name.empty() || producers.emplace(name, i).second) continue;
      fail(describe(graph.nodes[i]), " defines ", quote(name), ", which is already defined");
    }
  }
  return producers;
}

}  // namespace

void order_nodes(GraphProto& graph) {
  auto producers = find_producers(graph);
  const auto producer_of = [&](std::string_view name) {
    const auto [producer, is_new] = producers.emplace(name, kNoNode);
    if (is_new && !name.empty()) graph.free_names.push_back(name);
    return producer;
  };

  // Depth first, on a stack of our own: graphs may be very long.
  enum State : uint8_t { Waiting, Open, Placed };
  std::vector<State> states(graph.nodes.size(), Waiting);
  std::vector<size_t> order;
  std::vector<std::pair<size_t, size_t>> stack;  // a node, and how many of its reads are done
  for (size_t root = 0; root < graph.nodes.size(); ++root) {
    if (states[root] == Waiting) stack.emplace_back(root, 0);
    while (!stack.empty()) {
      const auto [index, read] = stack.back();
      const NodeProto& node = graph.nodes[index];
      const size_t inputs = node.inputs.size();
      states[index] = Open;
      if (read == inputs + node.captures.size()) {
        states[index] = Placed;
        order.push_back(index);
        stack.pop_back();
        continue;
      }
      ++stack.back().second;
      const std::string_view name =
          read < inputs ? node.inputs[read] : node.captures[read - inputs];
      const size_t producer = producer_of(name);
      if (producer == kNoNode || states[producer] == Placed) continue;
      if (states[producer] == Open) {
        fail("the graph has a cycle: ", describe(node), " reads ", quote(name),
             ", which depends on it");
      }
      stack.emplace_back(producer, 0);
    }
  }
  for (const ValueInfo& output : graph.outputs) producer_of(output.name);

  if (std::ranges::is_sorted(order)) return;
  std::vector<NodeProto> sorted;
  sorted.reserve(order.size());
  for (const size_t index : order) sorted.push_back(std::move(graph.nodes[index]));
  graph.nodes = std::move(sorted);
}

}  // namespace graphkiln
