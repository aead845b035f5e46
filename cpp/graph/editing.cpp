#include "graph/editing.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/system/memory.h"

namespace graphkiln {
namespace {

struct Copier {
  std::map<std::pair<const void*, size_t>, std::shared_ptr<void>> copies;

  void own(Tensor& tensor) {
    if (!is_mapped_file(tensor.owner)) return;
    auto& copy = copies[{tensor.data, tensor.bytes()}];
    if (!copy)
      copy = copy_weights({{static_cast<char*>(tensor.data), tensor.bytes()}, tensor.owner});
    tensor = {tensor.dtype, tensor.shape, copy.get(), copy};
  }

  void own(const Values& values) {
    for (Value* value : values) {
      if (value != nullptr) own(value->fact.constant);
    }
  }

  void own(Graph& graph) {
    own(graph.outputs());
    for (Node& node : graph.nodes) {
      own(node.inputs);
      for (Graph* body : node.bodies()) own(*body);
      for (const auto& [name, value] : node.attributes) {
        if (!std::holds_alternative<Tensor>(value)) continue;
        Tensor tensor = std::get<Tensor>(value);
        own(tensor);
        node.attributes.set(name, std::move(tensor));
      }
    }
  }
};

}  // namespace

void own_weights(Graph& graph, std::span<Tensor> defaults) {
  Copier copier;
  copier.own(graph);
  for (Tensor& tensor : defaults) copier.own(tensor);
}

Body clone(const Graph& graph) {
  auto copy = std::make_shared<Graph>();
  std::unordered_map<const Value*, Value*> twins{{nullptr, nullptr}};
  const auto translate = [&](Values values) {
    for (Value*& value : values) {
      const auto [twin, is_new] = twins.try_emplace(value);
      if (is_new) twin->second = copy->add_value(value->name, value->fact);
      value = twin->second;
    }
    return values;
  };
  copy->inputs = translate(graph.inputs);
  for (const Node& node : graph.nodes) {
    if (node.erased) continue;
    Node& twin = copy->add_node(node.type, translate(node.inputs), 0, node.attributes);
    twin.origin = node.origin;
    twin.rule = node.rule;
    twin.op = node.op;
    twin.prepared = node.prepared;
    twin.outputs = translate(node.outputs);
    for (Value* output : twin.outputs) output->producer = &twin;
    for (const auto& [name, value] : node.attributes) {
      if (const Body* body = std::get_if<Body>(&value)) twin.attributes.set(name, clone(**body));
    }
  }
  copy->set_outputs(translate(graph.outputs()));
  return copy;
}

void restore_order(Graph& graph) {
  std::unordered_map<const Node*, bool> placed;  // false while it waits for its inputs
  std::vector<Node*> order;
  std::vector<std::pair<Node*, size_t>> path;  // each with the next input to look at
  for (Node& start : graph.nodes) {
    if (placed.emplace(&start, false).second) path.emplace_back(&start, 0);
    while (!path.empty()) {
      const auto [node, input] = path.back();
      if (path.back().second++ == node->inputs.size()) {
        placed[order.emplace_back(node)] = true;
        path.pop_back();
      } else if (const Value* value = node->inputs[input]; value != nullptr && value->producer) {
        const auto [state, is_new] = placed.emplace(value->producer, false);
        if (is_new) path.emplace_back(value->producer, 0);
        require(is_new || state->second, node->origin, ": it depends on its own result");
      }
    }
  }
  for (const Node* node : order) graph.nodes.splice(graph.nodes.end(), graph.nodes, node->position);
}

bool is_ready_for(const Graph& graph, const Value& value, const Node& node) {
  if (value.producer == nullptr) return true;
  const std::list<Node>::const_iterator made = value.producer->position;
  return std::any_of(std::next(made), graph.nodes.end(),
                     [&](const Node& later) { return &later == &node; });
}

}  // namespace graphkiln
