#pragma once

#include "graph/graph.h"

namespace graphkiln {

// A copy with bodies of its own. It shares the constants' elements.
Body clone(const Graph& graph);

// Replaces the tensors that lie in mapped files by copies.
void own_weights(Graph& graph, std::span<Tensor> defaults);

// Puts each node after those whose results it reads, and moves no others. Fails on a cycle.
void restore_order(Graph& graph);

// Whether a value exists by the time `node` runs. Takes as long as the two are apart.
bool is_ready_for(const Graph& graph, const Value& value, const Node& node);

}  // namespace graphkiln
