#pragma once

#include "graph/graph.h"

namespace graphkiln::cpu {

// Moves the costly float16 nodes, and those that follow them, to float32, where the tuned kernels
// are. Values are rounded only where they leave such a region or the model casts them. Returns
// whether any node moved.
bool widen_halves(Graph& graph);

}  // namespace graphkiln::cpu
