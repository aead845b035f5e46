#pragma once

#include "graph/graph.h"

namespace graphkiln {

// Refuses an operator that we lack in this version of its domain.
void check_supported(std::string_view type, int64_t version);

// Restates a node of an older opset in the newest one's terms, and elaborates it. Returns the
// values that stand for its outputs.
Values upgrade(Graph& graph, Node& node, int64_t version);

}  // namespace graphkiln
