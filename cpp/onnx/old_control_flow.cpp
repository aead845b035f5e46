#include "onnx/old_control_flow.h"

#include "ops/core/builder.h"
#include "ops/core/op.h"

namespace graphkiln {
namespace {

// A graph of one Scan with these attributes, on operands that are named by their positions.
GraphProto wrapped(const NodeProto& scan, std::vector<AttributeProto> attributes,
                   std::deque<std::string>& names) {
  GraphProto graph{.free_names = scan.captures};
  NodeProto& node = graph.nodes.emplace_back(NodeProto{.type = "Scan",
                                                       .name = scan.name,
                                                       .attributes = std::move(attributes),
                                                       .captures = scan.captures,
                                                       .restated = true});
  const auto add = [&](std::vector<ValueInfo>& declared, std::vector<std::string_view>& used) {
    used.emplace_back(names.emplace_back(cat("graphkiln operand ", names.size())));
    declared.emplace_back().name = used.back();
  };
  for (size_t i = 1; i < scan.inputs.size(); ++i) add(graph.inputs, node.inputs);
  for (size_t i = 0; i < scan.outputs.size(); ++i) add(graph.outputs, node.outputs);
  return graph;
}

}  // namespace

GraphProto restate_batched_scan(const NodeProto& scan, std::deque<std::string>& names) {
  require(scan.inputs.size() > 1, "it has nothing to scan");
  if (!scan.inputs[0].empty()) unsupported("its input sequence_lens is not supported");
  std::vector<AttributeProto> attributes = scan.attributes;
  for (AttributeProto& attribute : attributes) {
    if (attribute.name == "directions") attribute.name = "scan_input_directions";
  }
  const auto one_batch = std::make_shared<GraphProto>(wrapped(scan, std::move(attributes), names));
  GraphProto graph = wrapped(scan,
                             {{.name = "body", .body = one_batch},
                              {.name = "num_scan_inputs", .value = std::ssize(scan.inputs) - 1}},
                             names);
  graph.inputs.emplace(graph.inputs.begin());  // in the place of sequence_lens
  return graph;
}

Value* as_declared(Graph& body, Value* scalar, const ValueInfo& declared) {
  if (!declared.shape || declared.shape->size() != 1) return scalar;
  Node& node = body.add_node("Unsqueeze", {scalar, body.add_constant(Tensor::of(Ints{0}))}, 1);
  node.op = find_op(node.type);
  node.origin = quote(declared.name);
  return elaborate(body, node)[0];
}

}  // namespace graphkiln
