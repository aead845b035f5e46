#pragma once

#include <list>
#include <string>
#include <vector>

#include "graph/attributes.h"
#include "graph/fact.h"

namespace graphkiln {

struct Op;
struct Node;

// An edge: a graph input, a constant, or one output of a node.
struct Value {
  std::string name;
  Fact fact;
  Node* producer = nullptr;
  std::vector<Node*> users;   // once per use
  int exposures = 0;          // how many graph outputs it is
  uint32_t number = 0;        // below its graph's `value_count`
  uint32_t last_dropped = 0;  // the place in `users` of the use that went last

  const Tensor& constant() const { return fact.constant; }
  size_t uses() const { return users.size() + exposures; }
};

using Values = std::vector<Value*>;

struct Node {
  std::string type;    // "Add", or with its domain, "com.microsoft.Attention"
  std::string origin;  // for messages: the model's node that this one came from
  std::string rule;    // the rule that made it, if any
  const Op* op = nullptr;
  Attributes attributes;
  std::shared_ptr<const void> prepared;  // see ops/core/prepared.h
  Values inputs;                         // null where an optional input is left out
  Values outputs;
  bool erased = false;
  uint32_t number = 0;  // below its graph's `node_count`
  std::list<Node>::iterator position;

  Value* input(size_t index) const { return index < inputs.size() ? inputs[index] : nullptr; }
  Value* output() const { return outputs[0]; }
  // The graphs among its attributes.
  std::vector<Graph*> bodies() const;
};

// Nodes in an order in which they can run. A node's body reads no outer value directly: what it
// captures follows the body's own inputs, and likewise the node's. Edit edges only through the
// methods here, which keep `users` right.
class Graph : public std::enable_shared_from_this<Graph> {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  std::list<Node> nodes;
  Values inputs;

  const Values& outputs() const { return outputs_; }
  void set_outputs(Values outputs);

  // How many it has ever had. A vector by number is far kinder to the caches than a map.
  size_t value_count() const { return value_count_; }
  size_t node_count() const { return node_count_; }

  Value* add_value(std::string name, Fact fact = {});
  Value* add_constant(Tensor tensor, std::string name = "");
  // Adds a node with new outputs, ahead of `before` or at the end.
  Node& add_node(std::string type, Values inputs, size_t outputs, Attributes attributes = {},
                 Node* before = nullptr);

  void set_inputs(Node& node, Values inputs);
  void set_input(Node& node, size_t index, Value* value);
  void replace_uses(Value* old_value, Value* new_value);
  // Erases a node if nothing uses it, and then whatever only it used. Erased nodes stay in `nodes`,
  // so that loops over them go on, until `sweep`.
  void erase_if_unused(Node& node);
  // Removes unused nodes and values.
  void sweep();
  // From now on, what `sweep` removes keeps its address, for outsiders that still point to it.
  void pin() { pinned_ = true; }

 private:
  void drop_use(Value& value, const Node& user);

  uint32_t value_count_ = 0, node_count_ = 0;
  bool pinned_ = false;
  bool edited_ = false;  // since the last sweep
  std::list<Node> swept_nodes_;
  std::list<Value> swept_values_;
  std::list<Value> values_;
  Values outputs_;
};

}  // namespace graphkiln
