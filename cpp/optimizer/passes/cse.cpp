#include "optimizer/passes/cse.h"

#include "ops/core/builder.h"
#include "ops/core/op.h"

namespace graphkiln {
namespace {

constexpr size_t kLargestShared = 256;
// Nodes that differ only in their attributes are compared one by one.
constexpr size_t kMostSiblings = 256;

}  // namespace

void CommonSubexpressions::share_constants(Graph& graph, Node& node) {
  for (Value* input : node.inputs) {
    if (input == nullptr || !input->constant()) continue;
    const Tensor& tensor = input->constant();
    if (!is_plain(tensor.dtype) || tensor.bytes() > kLargestShared) continue;
    size_t hash =
        std::hash<std::string_view>()({static_cast<const char*>(tensor.data), tensor.bytes()});
    hash += static_cast<size_t>(tensor.dtype);
    for (const int64_t size : tensor.shape) hash = hash * 31 + size;
    Value*& earlier = constants_[hash];
    // One that has lost its last use has lost its contents too.
    if (earlier == nullptr || !identical(earlier->constant(), tensor)) earlier = input;
    graph.replace_uses(input, earlier);
  }
}

bool CommonSubexpressions::merge(Graph& graph, Node& node) {
  share_constants(graph, node);
  if ((node.op->flags & Random) != 0 || node.op->enter != nullptr) return false;
  size_t hash = std::hash<std::string>()(node.type);
  for (const Value* input : node.inputs) hash = hash * 31 + std::hash<const Value*>()(input);
  for (size_t tried = 0; tried < kMostSiblings; ++tried, ++hash) {
    const Node& earlier = *nodes_.emplace(hash, &node).first;
    if (&earlier == &node) return false;
    if (earlier.erased || earlier.op != node.op || earlier.inputs != node.inputs ||
        earlier.outputs.size() != node.outputs.size() || earlier.attributes != node.attributes) {
      continue;
    }
    Builder(graph, node).replace(earlier.outputs);
    return true;
  }
  return false;
}

}  // namespace graphkiln
