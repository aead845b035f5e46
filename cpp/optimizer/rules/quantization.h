#pragma once

#include "graph/graph.h"

namespace graphkiln {

// Whether a node dequantizes 8-bit weights for a product whose other operand is dequantized too.
// A backend may compute that in integers, so the node is not folded.
bool feeds_quantized_product(const Node& node);

}  // namespace graphkiln
