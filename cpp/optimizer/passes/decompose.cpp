#include "optimizer/passes/decompose.h"

#include "ops/core/any_rank.h"
#include "ops/core/inference.h"
#include "optimizer/engine/rule.h"

namespace graphkiln {

bool decompose(Graph& graph, FunctionRef<bool(const Node&)> keeps) {
  bool in_bodies = false;
  const bool here = rewrite(graph, [&](Node& node) {
    for (Graph* body : node.bodies()) in_bodies |= decompose(*body, keeps);
    if (node.op->decompose == nullptr || keeps(node)) return false;
    try {
      expand_for_any_rank(graph, node, [](Graph& home, Node& whole) {
        // A decomposition relies on the shape rule's checks, so those must see each rank on trial.
        Inference(whole).run();
        for (const Value* input : whole.inputs) {
          if (input != nullptr) Builder::shape(input);
        }
        Builder builder(home, whole);
        whole.op->decompose(builder);
        return builder.results();
      });
    } catch (const Error& error) {
      throw blame(node, error);
    }
    return true;
  });
  return here || in_bodies;
}

bool decompose(Graph& graph) {
  return decompose(graph, [](const Node&) { return false; });
}

}  // namespace graphkiln
