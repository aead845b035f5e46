#include "onnx/old_control_flow.h"

#include <algorithm>

#include "ops/core/builder.h"
#include "ops/core/op.h"

namespace graphkiln {
namespace {

std::string_view fresh_name(std::deque<std::string>& names) {
  return names.emplace_back(cat("graphkiln operand ", names.size()));
}

// A graph of one Scan with these attributes, on the inputs from `first` on. Operands are named by
// their positions.
GraphProto wrapped(const NodeProto& scan, size_t first, std::vector<AttributeProto> attributes,
                   std::deque<std::string>& names) {
  GraphProto graph{.free_names = scan.captures};
  NodeProto& node = graph.nodes.emplace_back(NodeProto{.type = "Scan",
                                                       .name = scan.name,
                                                       .attributes = std::move(attributes),
                                                       .captures = scan.captures,
                                                       .restated = true});
  const auto add = [&](std::vector<ValueInfo>& declared, std::vector<std::string_view>& used) {
    declared.emplace_back().name = used.emplace_back(fresh_name(names));
  };
  for (size_t i = first; i < scan.inputs.size(); ++i) add(graph.inputs, node.inputs);
  for (size_t i = 0; i < scan.outputs.size(); ++i) add(graph.outputs, node.outputs);
  return graph;
}

// Gives a graph of one Scan a new first input: the steps to take. Zeros stand for the others.
void stop_early(GraphProto& graph, std::deque<std::string>& names) {
  NodeProto scan = std::exchange(graph.nodes, {})[0];
  const auto found = std::ranges::find(scan.attributes, "num_scan_inputs", &AttributeProto::name);
  const int64_t* scanned =
      found != scan.attributes.end() ? std::get_if<int64_t>(&found->value) : nullptr;
  require(scanned != nullptr && *scanned > 0 && *scanned <= std::ssize(scan.inputs),
          "its num_scan_inputs is missing or out of range");
  const size_t states = scan.inputs.size() - *scanned;
  const auto op = [&](std::string type, std::vector<std::string_view> inputs, size_t outputs = 1) {
    NodeProto node{.type = std::move(type), .name = scan.name, .inputs = std::move(inputs)};
    while (node.outputs.size() < outputs) node.outputs.push_back(fresh_name(names));
    return graph.nodes.emplace_back(std::move(node)).outputs[0];
  };
  const auto ints = [&](const Ints& values) {
    return graph.initializers.emplace_back(fresh_name(names), Tensor::of(values)).first;
  };
  const std::string_view steps = fresh_name(names);
  graph.inputs.emplace(graph.inputs.begin())->name = steps;
  const std::string_view zero = ints({0});
  const std::string_view all = op("Gather", {op("Shape", {scan.inputs.back()}), zero});
  const std::string_view left_out = op("Sub", {all, steps});
  const std::string_view pads = op("Mul", {left_out, ints({0, 1})});
  const std::string_view sizes = op("Add", {pads, op("Mul", {steps, ints({1, 0})})});
  for (size_t i = states; i < scan.inputs.size(); ++i)
    scan.inputs[i] = op("Split", {scan.inputs[i], sizes}, 2);
  graph.nodes.push_back(scan);
  for (size_t i = states; i < scan.outputs.size(); ++i)
    graph.outputs[i].name = op("Pad", {scan.outputs[i], pads, "", zero});
}

}  // namespace

GraphProto restate_batched_scan(const NodeProto& scan, std::deque<std::string>& names) {
  require(scan.inputs.size() > 1, "it has nothing to scan");
  std::vector<AttributeProto> attributes = scan.attributes;
  for (AttributeProto& attribute : attributes) {
    if (attribute.name == "directions") attribute.name = "scan_input_directions";
  }
  const auto entry = std::make_shared<GraphProto>(wrapped(scan, 1, std::move(attributes), names));
  const bool has_lengths = !scan.inputs[0].empty();
  if (has_lengths) stop_early(*entry, names);
  GraphProto graph = wrapped(scan, has_lengths ? 0 : 1,
                             {{.name = "body", .body = entry},
                              {.name = "num_scan_inputs", .value = std::ssize(entry->inputs)}},
                             names);
  if (!has_lengths) graph.inputs.emplace(graph.inputs.begin());  // in the place of sequence_lens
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
