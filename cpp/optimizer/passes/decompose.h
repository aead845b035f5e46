#pragma once

#include "base/function_ref.h"
#include "graph/graph.h"

namespace graphkiln {

// Replaces the nodes whose operator has a `decompose`, in bodies too, unless `keeps` takes them
// whole. Returns whether there were any.
bool decompose(Graph& graph, FunctionRef<bool(const Node&)> keeps);
bool decompose(Graph& graph);

}  // namespace graphkiln
