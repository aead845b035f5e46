#pragma once

#include "backends/device/findings.h"
#include "graph/graph.h"

namespace graphkiln::device {

// The nodes that only devices have. Each decomposes where a device cannot run it.
constexpr std::string_view kAddmm = "graphkiln.device.Addmm";    // MatMul(a, matrix) + term
constexpr std::string_view kSilu = "graphkiln.device.Silu";      // x * Sigmoid(x)
constexpr std::string_view kSwiglu = "graphkiln.device.Swiglu";  // Silu(gate) * up
// Of x and two tables: each half of a row is x's first half times that half of the first table,
// plus x's second half times that of the second. With "turns" they are [cos, sin] and [-sin, cos].
constexpr std::string_view kRotate = "graphkiln.device.Rotate";

// Rewrites a graph and its bodies to take fewer calls, for the operators that a device has.
void fuse(Graph& graph, const Findings& findings);

}  // namespace graphkiln::device
