#pragma once

#include "graph/graph.h"

namespace graphkiln::cpu {

// Moves the costly 16-bit nodes, and those that follow them, to float32, where the tuned kernels
// are. Values are rounded where they leave such a region, where the model casts them, and all the
// way to an operator that is not continuous. It covers the bodies. Returns whether any node moved.
bool widen_float16(Graph& graph);

}  // namespace graphkiln::cpu
