#pragma once

#include "graph/graph.h"

namespace graphkiln {

// Puts the branch that an If always takes in its place. Returns whether it did.
bool inline_taken_branch(Graph& graph, Node& node);

}  // namespace graphkiln
