#pragma once

#include <optional>

#include "graph/graph.h"

namespace graphkiln {

// State that a run adds positions to along one axis, as it does to keys and values.
struct Cache {
  size_t axis = 0;
  const Node* update = nullptr;      // the node that adds them
  std::vector<const Node*> windows;  // Slices before or after it, which may drop the oldest
  bool is_direct = true;             // no other node lies between the past and the present
};

// A node between caches on a device and their attention, which spares that a new shape at each
// token. Its results are its first five inputs. But where the caches grow in place, the keys and
// values reach on to a multiple of `kRoundedTo` positions, and the mask is the padded one. The
// counts lose their contents, so that attention is not bound to those.
constexpr std::string_view kRounding = "graphkiln.device.RoundCaches";
constexpr int64_t kRoundedTo = 128;
namespace rounding {
enum Operand : uint8_t { Keys, Vals, Mask, Past, Lengths, KeyCache, ValueCache, PaddedMask };
constexpr size_t kAxis = 2;
}  // namespace rounding

// Nothing unless `present` is `past` with more positions.
std::optional<Cache> find_cache(const Value* past, const Value* present);

// Whether any output of the graph or of a body is an input with more positions.
bool extends_cache(const Graph& graph);

// Whether a run may add to the memory of `past`.
bool grows_in_place(const Cache& cache, const Value& past);

// Where the cache's own length does not tell how many positions it has seen, values that do: a
// window before and after its Concat, or an update's total.
Values probes_of(const Cache& cache);

}  // namespace graphkiln
