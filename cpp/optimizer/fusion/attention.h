#pragma once

#include "graph/graph.h"

namespace graphkiln {

// Turns the attention that exporters spell in standard operators into attention nodes, in a graph
// but not in its bodies. For a backend that keeps those whole.
void fuse_attention(Graph& graph);

}  // namespace graphkiln
