#pragma once

#include <string>

#include "graph/graph.h"

namespace graphkiln {

// Builds what replaces one node. New nodes go ahead of it, take its name in messages, and have
// their facts at once.
class Builder {
 public:
  Builder(Graph& graph, Node& node) : graph(graph), node(node), attributes(node.attributes) {}

  Graph& graph;
  Node& node;
  const Attributes& attributes;

  // Null for an input that is left out.
  Value* in(size_t index) const { return node.input(index); }
  // The shape of a value whose rank must be known at load.
  static const Dims& shape(const Value* value);

  Value* op(std::string type, Values inputs, Attributes attributes = {});
  Values op(std::string type, Values inputs, Attributes attributes, size_t outputs);

  Value* constant(Tensor tensor) { return graph.add_constant(std::move(tensor)); }
  Value* ints(const Ints& values) { return constant(Tensor::of(values)); }
  // A scalar of the same type as `like`.
  Value* scalar(double number, const Value* like);
  Value* cast(Value* value, DType dtype);

  // Puts these values in place of the node's outputs. Any beyond the node's own are ignored. The
  // node is left unused, for the caller to erase.
  void replace(const Values& results);
  void replace(Value* result) { replace(Values{result}); }
  // What stands for the node's outputs now.
  const Values& results() const { return results_; }

 private:
  Values results_ = node.outputs;
};

// Finds a new node's facts, and expands it if it is a composite. Returns the values that now stand
// for its outputs.
Values elaborate(Graph& graph, Node& node);

}  // namespace graphkiln
