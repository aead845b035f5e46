#pragma once

#include "graph/graph.h"

namespace graphkiln {

// Refuses an operator that we lack in this version of its domain.
void check_supported(std::string_view type, int64_t version);

// Whether an attribute of older opsets is an input in newer ones.
bool became_input(std::string_view type, std::string_view attribute);

// Restates a node of an older opset in the newest one's terms, and elaborates it. Returns the
// values that stand for its outputs.
Values upgrade(Graph& graph, Node& node, int64_t version);

}  // namespace graphkiln
