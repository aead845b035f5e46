#pragma once

#include "graph/graph.h"

namespace graphkiln {

// The nodes that `wanted` depends on, in an order that keeps few bytes live at once. Null values
// are ignored.
std::vector<const Node*> running_order(const Graph& graph, const Values& wanted);

}  // namespace graphkiln
