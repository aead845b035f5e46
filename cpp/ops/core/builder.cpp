#include "ops/core/builder.h"

#include "base/tensor/convert.h"
#include "ops/core/any_rank.h"
#include "ops/core/inference.h"

namespace graphkiln {

const Dims& Builder::shape(const Value* value) {
  require(value != nullptr, "an input that it needs is missing");
  if (!value->fact.shape) throw UnknownRank(value);
  return *value->fact.shape;
}

Value* Builder::op(std::string type, Values inputs, Attributes attributes) {
  return op(std::move(type), std::move(inputs), std::move(attributes), 1)[0];
}

Values Builder::op(std::string type, Values inputs, Attributes attributes, size_t outputs) {
  const Op* op = find_op(type);
  if (op == nullptr) unsupported("it needs the operator ", type);
  Node& added =
      graph.add_node(std::move(type), std::move(inputs), outputs, std::move(attributes), &node);
  added.op = op;
  added.origin = node.origin;
  return elaborate(graph, added);
}

Value* Builder::scalar(double number, const Value* like) {
  require(like != nullptr, "an input that it needs is missing");
  Value* value = constant(Tensor::scalar(number));
  if (like->fact.dtype == DType::Undefined)
    unsupported("the type of ", quote(like->name), " is unknown");
  value->fact = Fact::of(converted(value->constant(), like->fact.dtype));
  return value;
}

Value* Builder::cast(Value* value, DType dtype) {
  if (value != nullptr && value->fact.dtype == dtype) return value;
  return op("Cast", {value}, {{"to", static_cast<int64_t>(dtype)}});
}

void Builder::replace(const Values& results) {
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    results_[i] = i < results.size() ? results[i] : nullptr;
    if (results_[i] != nullptr) {
      graph.replace_uses(node.outputs[i], results_[i]);
    } else if (node.outputs[i]->uses() > 0) {
      unsupported("its output ", i, " is not supported");
    }
  }
}

Values elaborate(Graph& graph, Node& node) {
  const auto once = [](Graph& home, Node& added) {
    Inference rule(added);
    std::vector<Fact>& facts = rule.run();
    for (size_t i = 0; i < facts.size(); ++i) added.outputs[i]->fact = std::move(facts[i]);
    if (added.op->expand == nullptr) return added.outputs;
    Builder builder(home, added);
    added.op->expand(builder);
    return builder.results();
  };
  return expand_for_any_rank(graph, node, once);
}

}  // namespace graphkiln
