#pragma once

#include "backends/cpu/gemm/packing.h"

namespace graphkiln::cpu {

// Whether the micro-kernels can take a MatMulNBits node's weights.
bool can_pack_codes(const Node& node);
// Packs them, and describes the panels for rows of floats.
Tensor pack_codes(const Node& node, Packing& packing);

}  // namespace graphkiln::cpu
