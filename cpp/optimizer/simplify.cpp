#include "optimizer/simplify.h"

#include "optimizer/engine/options.h"
#include "optimizer/engine/rule.h"
#include "optimizer/passes/constant_folding.h"
#include "optimizer/passes/cse.h"
#include "optimizer/passes/inline_branches.h"

namespace graphkiln {
namespace {

// One round does nearly everything; the next catches what was still shared during the first.
constexpr int kMostRounds = 3;

const NamedPass folding{"fold-constants"}, inlining{"inline-branches"}, merging{"merge-repeats"};

void simplify_with(Folder& folder, Graph& graph) {
  bool changed = true;
  for (int round = 0; changed && round < kMostRounds; ++round) {
    CommonSubexpressions repeats;
    changed = rewrite(graph, [&](Node& node) {
      return attempt(folding.name, graph, node, [&] { return folder.fold(graph, node); }) ||
             attempt(inlining.name, graph, node,
                     [&] { return inline_taken_branch(graph, node); }) ||
             apply_own_rules(graph, node) || simplifications().apply(graph, node) ||
             attempt(merging.name, graph, node, [&] { return repeats.merge(graph, node); });
    });
  }
  for (const Node& node : graph.nodes) {
    for (Graph* body : node.bodies()) simplify_with(folder, *body);
  }
}

}  // namespace

void simplify(Graph& graph) {
  Folder folder(graph);
  simplify_with(folder, graph);
}

}  // namespace graphkiln
