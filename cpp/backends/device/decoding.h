// What lets a decoder give the device the same shapes from token to token.
#pragma once

#include <unordered_set>

#include "backends/device/findings.h"
#include "graph/graph.h"

namespace graphkiln::device {

// Puts a `kRounding` node ahead of each attention that reads caches.
void round_caches(Graph& graph, const Findings& findings);

// The nodes of a decoder that work out positions and masks from shapes and inputs. The host runs
// them, since their shapes change with each token. Empty for a graph without caches.
std::unordered_set<const Node*> bookkeeping_of(const Graph& graph);

}  // namespace graphkiln::device
