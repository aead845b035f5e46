#include "runtime/plan/caches.h"

#include <algorithm>

#include "ops/attention/cache_update.h"

namespace graphkiln {
namespace {

// A convolution's state is copied faster than its moving window would be bound anew.
constexpr int64_t kLeastWindow = 64;
// More nodes than any exporter puts between a past and its present.
constexpr int kLongestUpdate = 8;

// The only axis in an input that lists them.
std::optional<int64_t> only_axis(const Node& node, size_t input) {
  const Value* axes = node.input(input);
  if (axes == nullptr || !axes->constant() || axes->constant().count() != 1) return std::nullopt;
  return axes->constant().to_int();
}

std::optional<int64_t> axis_of(const Node& node) {
  if (node.type == "Concat") return node.attributes.get<int64_t>("axis");
  if (caches::is_update(node)) return node.attributes.integer("axis", -2);
  if (node.type == "Pad") return only_axis(node, 3);
  if (node.type != "Slice" || (node.input(4) != nullptr && only_axis(node, 4) != 1))
    return std::nullopt;
  if (node.input(3) != nullptr) return only_axis(node, 3);
  return node.inputs[1]->fact.shape == Dims{1} ? std::optional<int64_t>(0) : std::nullopt;
}

// A merged decoder has one branch for the first step, and one that extends the cache.
std::optional<Cache> find_in_branches(const Value* past, const Value* present) {
  const Node& node = *present->producer;
  const auto captured = std::ranges::find(node.inputs, past);
  if (captured == node.inputs.end()) return std::nullopt;
  const auto from_end = node.inputs.end() - captured;
  const auto output = std::ranges::find(node.outputs, present) - node.outputs.begin();
  for (const Graph* body : node.bodies()) {
    if (from_end > std::ssize(body->inputs)) continue;
    const auto cache = find_cache(*(body->inputs.end() - from_end), body->outputs().at(output));
    if (cache && cache->windows.empty()) return Cache{cache->axis, &node, {}, false};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Cache> find_cache(const Value* past, const Value* present) {
  if (!past->fact.shape) return std::nullopt;
  const auto rank = std::ssize(*past->fact.shape);
  Cache cache;
  std::optional<int64_t> axis;
  for (const Value* value = present; value != past; value = value->producer->input(0)) {
    const Node* node = value != nullptr ? value->producer : nullptr;
    if (node == nullptr) return std::nullopt;
    if (node->type == "If" && !axis) return find_in_branches(past, value);
    if (value != node->output()) return std::nullopt;
    if (node->type == "Cast" || node->type == "Identity") {
      cache.is_direct = false;
      continue;
    }
    const std::optional<int64_t> own = axis_of(*node);
    if (!own || *own < -rank || *own >= rank || (axis && *axis != (*own + rank) % rank))
      return std::nullopt;
    axis = (*own + rank) % rank;
    if (node->type == "Slice") {
      cache.windows.push_back(node);
    } else if (cache.update == nullptr && node->type != "Pad") {
      cache.update = node;
    } else if (node->type == "Pad" && cache.update != nullptr &&
               cache.update->type == "TensorScatter") {
      // It makes room for a TensorScatter.
      cache.update = node;
      cache.is_direct = false;
    } else {
      return std::nullopt;
    }
  }
  if (cache.update == nullptr || (cache.update->type != "Concat" && !cache.windows.empty()))
    return std::nullopt;
  cache.axis = *axis;
  return cache;
}

bool extends_cache(const Graph& graph) {
  const auto is_present = [](const Value* output) {
    const Value* past = output;
    for (int i = 0; i < kLongestUpdate && past->producer != nullptr; ++i) {
      past = past->producer->input(0);
      if (past == nullptr) return false;
    }
    return past->producer == nullptr && !past->constant() && find_cache(past, output);
  };
  return std::ranges::any_of(graph.outputs(), is_present) ||
         std::ranges::any_of(graph.nodes, [](const Node& node) {
           return std::ranges::any_of(node.bodies(),
                                      [](const Graph* body) { return extends_cache(*body); });
         });
}

bool grows_in_place(const Cache& cache, const Value& past) {
  if (!cache.is_direct) return false;
  if (cache.update->type == "Concat") {
    const Dim& length = (*past.fact.shape)[cache.axis];
    return cache.windows.empty() || !length.is_constant() || length.value() >= kLeastWindow;
  }
  // An update may overwrite positions, which nothing else must then read.
  const auto reads = [](const Node* user) { return user->type != "Shape"; };
  return past.exposures == 0 && std::ranges::count_if(past.users, reads) == 1;
}

Values probes_of(const Cache& cache) {
  const Node& update = *cache.update;
  if (update.type == caches::kUpdate) return {update.inputs[caches::Total]};
  return cache.windows.empty() ? Values{} : Values{update.inputs[0], update.output()};
}

}  // namespace graphkiln
