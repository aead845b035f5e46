#include "graph/graph.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "graph/communication.h"

namespace graphkiln {

std::vector<Graph*> Node::bodies() const {
  std::vector<Graph*> graphs;
  for (const auto& entry : attributes) {
    if (const Body* body = std::get_if<Body>(&entry.value)) graphs.push_back(body->get());
  }
  return graphs;
}

void Graph::drop_use(Value& value, const Node& user) {
  auto& users = value.users;
  // Rules go in the graph's order, so among many uses the next to go is beside the last.
  for (size_t reach = 0, start = value.last_dropped; users.back() != &user; ++reach) {
    for (const size_t place : {start + reach, start - reach}) {
      if (place >= users.size() || users[place] != &user) continue;
      std::swap(users[place], users.back());
      value.last_dropped = place;
      break;
    }
  }
  users.pop_back();
}

void Graph::set_outputs(Values outputs) {
  edited_ = true;
  for (Value* value : outputs_) --value->exposures;
  outputs_ = std::move(outputs);
  for (Value* value : outputs_) ++value->exposures;
}

Value* Graph::add_value(std::string name, Fact fact) {
  edited_ = true;
  return &values_.emplace_back(
      Value{.name = std::move(name), .fact = std::move(fact), .number = value_count_++});
}

Value* Graph::add_constant(Tensor tensor, std::string name) {
  return add_value(std::move(name), Fact::of(std::move(tensor)));
}

Node& Graph::add_node(std::string type, Values inputs, size_t outputs, Attributes attributes,
                      Node* before) {
  const auto position = nodes.emplace(before != nullptr ? before->position : nodes.end());
  Node& node = *position;
  node.position = position;
  node.number = node_count_++;
  node.type = std::move(type);
  node.attributes = std::move(attributes);
  set_inputs(node, std::move(inputs));
  for (size_t i = 0; i < outputs; ++i) node.outputs.emplace_back(add_value(""))->producer = &node;
  return node;
}

void Graph::set_inputs(Node& node, Values inputs) {
  edited_ = true;
  while (!inputs.empty() && inputs.back() == nullptr) inputs.pop_back();
  for (Value* value : node.inputs) {
    if (value != nullptr) drop_use(*value, node);
  }
  node.inputs = std::move(inputs);
  for (Value* value : node.inputs) {
    if (value != nullptr) value->users.push_back(&node);
  }
}

void Graph::set_input(Node& node, size_t index, Value* value) {
  Values inputs = node.inputs;
  inputs.resize(std::max(inputs.size(), index + 1));
  inputs[index] = value;
  set_inputs(node, std::move(inputs));
}

void Graph::replace_uses(Value* old_value, Value* new_value) {
  if (old_value == new_value) return;
  edited_ = true;
  for (Node* user : std::exchange(old_value->users, {})) {
    *std::ranges::find(user->inputs, old_value) = new_value;
    new_value->users.push_back(user);
  }
  if (old_value->exposures > 0) std::ranges::replace(outputs_, old_value, new_value);
  new_value->exposures += std::exchange(old_value->exposures, 0);
  if (new_value->name.empty()) new_value->name = old_value->name;
}

void Graph::erase_if_unused(Node& node) {
  const auto stays = [](const Node& next) {
    return next.erased || std::ranges::any_of(next.outputs, &Value::uses) ||
           (communicates(next.type) && !next.outputs.empty());
  };
  if (stays(node)) return;
  for (std::vector<Node*> pending{&node}; !pending.empty();) {
    Node& next = *pending.back();
    pending.pop_back();
    if (stays(next)) continue;
    edited_ = next.erased = true;
    for (Value* value : std::exchange(next.inputs, {})) {
      if (value == nullptr) continue;
      drop_use(*value, next);
      if (value->uses() > 0) continue;
      // Weights are freed at once, so that folding and packing never hold two copies of them all.
      value->fact.constant = {};
      if (value->producer != nullptr) pending.push_back(value->producer);
    }
  }
}

void Graph::sweep() {
  if (!edited_) return;
  for (Node& node : std::views::reverse(nodes)) erase_if_unused(node);
  const std::unordered_set<const Value*> kept(inputs.begin(), inputs.end());
  const auto remove = [&](auto& items, auto& swept, const auto& is_unused) {
    for (auto next = items.begin(); next != items.end();) {
      if (const auto item = next++; is_unused(*item)) swept.splice(swept.end(), items, item);
    }
    if (!pinned_) swept.clear();
  };
  remove(values_, swept_values_, [&](Value& value) {
    const bool unused = value.producer != nullptr ? value.producer->erased
                                                  : value.uses() == 0 && !kept.contains(&value);
    if (unused) value.fact = {};
    return unused;
  });
  remove(nodes, swept_nodes_, [](const Node& node) { return node.erased; });
  edited_ = false;
}

}  // namespace graphkiln
