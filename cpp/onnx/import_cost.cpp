#include "onnx/import_cost.h"

namespace graphkiln {

size_t weight_of(const NodeProto& proto, const Arguments& arguments) {
  size_t bytes = proto.name.size() + proto.type.size() + proto.overload.size();
  for (const AttributeProto& given : proto.attributes)
    bytes += given.name.size() + given.reference.size();
  for (const auto* names : {&proto.inputs, &proto.outputs, &proto.captures}) {
    for (const std::string_view name : *names) bytes += kBytesPerOperand + name.size();
  }
  for (const auto& [name, attribute] : arguments) {
    const bool shared =
        proto.type == "Constant" && std::holds_alternative<Tensor>(attribute->value);
    if (!attribute->body && !shared) bytes += attribute->message.size();
  }
  return bytes;
}

size_t weight_of(const GraphProto& proto) {
  size_t bytes = 0;
  for (const auto& weight : proto.initializers) bytes += kBytesPerOperand + weight.first.size();
  for (const auto* values : {&proto.inputs, &proto.outputs}) {
    for (const ValueInfo& info : *values) bytes += kBytesPerOperand + info.name.size();
  }
  return bytes;
}

size_t count_last(const Graph& graph, size_t count) {
  auto node = graph.nodes.rbegin();
  for (size_t left = count; left > 0; --left, ++node) {
    for (const Graph* body : node->bodies()) count += count_last(*body, body->nodes.size());
  }
  return count;
}

}  // namespace graphkiln
