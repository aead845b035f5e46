// What lets a decoder give the device the same shapes from token to token.
#pragma once

#include <unordered_set>

#include "backends/device/findings.h"
#include "graph/graph.h"

namespace graphkiln::device {

// Gives keys and values with zeros beyond their entry's length. ScaledDotProductAttention only
// masks those positions, which does not stop a NaN. The last two inputs are optional: they are
// those of a `kRounding` node, and may show that it has already left zeros there.
constexpr std::string_view kClearPadding = "graphkiln.device.ClearPadding";
namespace padding {
enum Operand : uint8_t { Keys, Vals, Counts, UnroundedKeys, UnroundedLengths };
}  // namespace padding

// Puts a `kRounding` node ahead of each attention that reads caches, and a `kClearPadding` node
// ahead of each that has lengths.
void prepare_caches(Graph& graph, const Findings& findings);

// The nodes of a decoder that work out positions and masks from shapes and inputs. The host runs
// them, since their shapes change with each token. Empty for a graph without caches.
std::unordered_set<const Node*> bookkeeping_of(const Graph& graph);

}  // namespace graphkiln::device
