#pragma once

#include "ops/core/builder.h"

namespace graphkiln::cpu {

// Replaces a float32 Conv with constant weights, if Winograd's algorithm should run it fastest.
// The attribute "winograd_tile" overrides the estimate.
Value* lower_to_winograd(Builder& b);

}  // namespace graphkiln::cpu
