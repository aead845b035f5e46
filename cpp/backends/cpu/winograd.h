#pragma once

#include "graph/graph.h"

namespace graphkiln::cpu {

// The side of the output tile for which Winograd's algorithm should run a Conv with constant
// weights fastest, or zero if the direct product should. The attribute "winograd_tile" overrides
// the estimate.
int64_t choose_winograd_tile(const Node& conv);

// Transforms and packs 3x3 filters. The result is absent if they are not finite, or nearly so.
Tensor winograd_weights(const Tensor& weights, int64_t tile);

}  // namespace graphkiln::cpu
