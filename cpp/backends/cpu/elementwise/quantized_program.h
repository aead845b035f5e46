#pragma once

#include "graph/graph.h"

namespace graphkiln::cpu {

// Joins each QuantizeLinear with the fused element-wise node and the DequantizeLinear nodes that
// feed it, so that the floats between them never leave the first-level cache.
void fuse_quantization(Graph& graph);

}  // namespace graphkiln::cpu
