#pragma once

#include "graph/graph.h"

namespace graphkiln {

// Rewrites a graph and its bodies into a cheaper equal one, whatever the backend.
void simplify(Graph& graph);

}  // namespace graphkiln
