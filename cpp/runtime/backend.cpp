#include "runtime/backend.h"

#include "optimizer/passes/decompose.h"
#include "optimizer/simplify.h"

namespace graphkiln {

void lower_for(const Backend& backend, Graph& graph, bool optimize) {
  if (optimize) backend.fuse(graph);
  const auto keeps = [&](const Node& node) {
    return node.op->kernel != nullptr || backend.keeps_whole(node);
  };
  if (decompose(graph, keeps) && optimize) simplify(graph);
  backend.lower(graph);
}

}  // namespace graphkiln
