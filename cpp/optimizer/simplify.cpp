#include "optimizer/simplify.h"

#include "optimizer/folding.h"
#include "optimizer/rule.h"

namespace graphkiln {
namespace {

// One round does nearly everything; the next catches what was still shared during the first.
constexpr int kMostRounds = 3;

}  // namespace

void simplify(Graph& graph) {
  bool changed = true;
  for (int round = 0; changed && round < kMostRounds; ++round) {
    Repeats repeats;
    changed = rewrite(graph, [&](Node& node) {
      return fold_constants(graph, node) || inline_taken_branch(graph, node) ||
             simplifications().apply(graph, node) || repeats.merge(graph, node);
    });
  }
  for (const Node& node : graph.nodes) {
    for (Graph* body : node.bodies()) simplify(*body);
  }
}

}  // namespace graphkiln
