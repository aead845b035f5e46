#include "optimizer/passes/inline_branches.h"

#include <unordered_map>

#include "ops/core/builder.h"

namespace graphkiln {

bool inline_taken_branch(Graph& graph, Node& node) {
  if (node.type != "If") return false;
  const Tensor& condition = node.inputs[0]->constant();
  if (!condition || condition.count() != 1) return false;
  const Graph& branch =
      *node.attributes.get<Body>(condition.to_int() != 0 ? "then_branch" : "else_branch");
  std::unordered_map<const Value*, Value*> outer{{nullptr, nullptr}};
  for (size_t i = 0; i < branch.inputs.size(); ++i) outer[branch.inputs[i]] = node.inputs[i + 1];
  const auto translate = [&](Values values) {
    for (Value*& value : values) {
      if (!outer.contains(value)) outer[value] = graph.add_value(value->name, value->fact);
      value = outer[value];
    }
    return values;
  };
  for (const Node& inner : branch.nodes) {
    Node& copy = graph.add_node(inner.type, translate(inner.inputs), inner.outputs.size(),
                                inner.attributes, &node);
    copy.op = inner.op;
    copy.prepared = inner.prepared;
    copy.origin = inner.origin;
    for (size_t i = 0; i < inner.outputs.size(); ++i) {
      copy.outputs[i]->name = inner.outputs[i]->name;
      copy.outputs[i]->fact = inner.outputs[i]->fact;
      outer[inner.outputs[i]] = copy.outputs[i];
    }
  }
  Builder(graph, node).replace(translate(branch.outputs()));
  return true;
}

}  // namespace graphkiln
