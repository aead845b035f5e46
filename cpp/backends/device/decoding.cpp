#include "backends/device/decoding.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "ops/attention/cache_update.h"
#include "ops/attention/dot_product.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/broadcast.h"
#include "runtime/plan/caches.h"

namespace graphkiln::device {
namespace {

using namespace helpers;
using rounding::kAxis;

constexpr size_t kResults = rounding::KeyCache;

void infer_rounding(Inference& rule) {
  for (const size_t input :
       {rounding::Keys, rounding::Vals, rounding::KeyCache, rounding::ValueCache})
    rule.shape(input, 4);
  require(!rule.has(rounding::Mask) ||
              (rule.rank(rounding::Mask) > 0 && rule.has(rounding::PaddedMask)),
          "its mask cannot be padded");
  for (size_t i = 0; i < kResults; ++i) {
    rule.out(i) = rule.has(i) ? Fact{rule.dtype(i), rule.in(i).shape} : Fact{DType::Int64, Dims{0}};
  }
}

void infer_clearing(Inference& rule) {
  const Dims entries{rule.shape(padding::Counts, 1)[0], 1, 1, 1};
  for (const size_t i : {padding::Keys, padding::Vals})
    rule.out(i) = Fact{rule.dtype(i), broadcast(rule.shape(i, 4), entries)};
}

const Operators registered{
    {.name = kClearPadding, .inputs = {3, 5}, .outputs = {2, 2}, .infer = infer_clearing},
    {.name = kRounding, .inputs = {2, 8}, .outputs = {kResults, kResults}, .infer = infer_rounding},
};

bool has_heads(const Value* x) { return x->fact.shape && x->fact.shape->size() == 4; }

// The growing cache that keys or values are a view of, or null.
Value* cache_behind(Value* x) {
  if (!has_heads(x) || Builder::shape(x)[kAxis].is_constant()) return nullptr;
  while (x->producer != nullptr && x->producer->op->view != nullptr) x = x->producer->inputs[0];
  if (x->producer == nullptr || !has_heads(x)) return nullptr;
  const Value* past = x->producer->input(0);
  if (past != nullptr && past->producer != nullptr && past->producer->type == "Slice")
    past = past->producer->inputs[0];
  if (past == nullptr || past->producer != nullptr || past->constant()) return nullptr;
  const std::optional<Cache> cache = find_cache(past, x);
  return cache && cache->axis == kAxis && grows_in_place(*cache, *past) ? x : nullptr;
}

bool is_index(const Value* x) {
  const DType dtype = x->fact.dtype;
  return dtype == DType::Int64 || dtype == DType::Int32 || dtype == DType::Bool;
}

void round_caches(Graph& graph, const Findings& findings) {
  const auto can = [&](const char* name, DType operand, DType result) {
    const Finding* found = findings.find(name, operand, result);
    return found != nullptr && !found->slots.empty();
  };
  // Layers share these.
  std::map<const Value*, Value*> padded;
  std::vector<std::pair<Dim, Value*>> counts;
  for (Node& node : graph.nodes) {
    if (node.erased || node.type != heads::kAttention) continue;
    Value* keys = node.input(heads::Key);
    Value* values = node.input(heads::Val);
    Value* mask = node.input(heads::Bias);
    Value* lengths = node.input(heads::Lengths);
    Value* key_cache = cache_behind(keys);
    Value* value_cache = cache_behind(values);
    if (key_cache == nullptr || value_cache == nullptr || !has_heads(node.input(heads::Query)) ||
        (mask != nullptr && mask->fact.shape.value_or(Dims{}).empty()))
      continue;
    // A mask or a count must hide the spare positions.
    Builder b(graph, node);
    if (mask != nullptr && !padded.contains(mask)) {
      Value* blocks =
          compute(b, "Div", compute(b, "Add", length(b, mask, -1), kRoundedTo - 1), kRoundedTo);
      padded[mask] = pad_to(b, mask, -1, compute(b, "Mul", blocks, kRoundedTo), -HUGE_VAL);
    } else if (mask == nullptr && lengths == nullptr) {
      const auto selects = [&](const Value* x) {
        return can("Where", x->fact.dtype, x->fact.dtype);
      };
      if (!can("Lt", DType::Int64, DType::UInt8) || !can("Minimum", DType::Int64, DType::Int64) ||
          !selects(keys) || !selects(values))
        continue;
      const Dim& count = Builder::shape(keys)[kAxis];
      const auto found = std::ranges::find(counts, count, &std::pair<Dim, Value*>::first);
      lengths = found != counts.end() ? found->second
                                      : counts.emplace_back(count, length(b, keys, kAxis)).second;
    }
    const Values given{keys,    values,    mask,        node.input(heads::Past),
                       lengths, key_cache, value_cache, mask != nullptr ? padded[mask] : nullptr};
    const Values results = b.op(std::string(kRounding), given, {}, kResults);
    Values inputs = node.inputs;
    inputs.resize(std::max<size_t>(inputs.size(), heads::Lengths + 1));
    for (size_t i = 0; i < kResults; ++i) {
      if (given[i] != nullptr) inputs[heads::Key + i] = results[i];
    }
    graph.set_inputs(node, std::move(inputs));
  }
}

void clear_padding(Graph& graph, Node& attention) {
  Values inputs = attention.inputs;
  Values given{inputs[heads::Key], inputs[heads::Val], inputs[heads::Lengths]};
  if (const Node* node = given[padding::Keys]->producer; node != nullptr && node->type == kRounding)
    given.insert(given.end(), {node->input(rounding::Keys), node->input(rounding::Lengths)});
  const Values cleared = Builder(graph, attention).op(std::string(kClearPadding), given, {}, 2);
  inputs[heads::Key] = cleared[padding::Keys];
  inputs[heads::Val] = cleared[padding::Vals];
  graph.set_inputs(attention, std::move(inputs));
}

using Attentions = std::vector<std::pair<Graph*, Node*>>;

void find_with_lengths(Graph& graph, Attentions& found) {
  for (Node& node : graph.nodes) {
    if (node.erased) continue;
    for (Graph* body : node.bodies()) find_with_lengths(*body, found);
    if (node.type == heads::kAttention && node.input(heads::Lengths) != nullptr)
      found.emplace_back(&graph, &node);
  }
}

}  // namespace

void prepare_caches(Graph& graph, const Findings& findings) {
  // Rounding gives lengths to others too, but only zeros lie beyond those.
  Attentions padded;
  find_with_lengths(graph, padded);
  round_caches(graph, findings);
  for (const auto& [owner, attention] : padded) clear_padding(*owner, *attention);
}

std::unordered_set<const Node*> bookkeeping_of(const Graph& graph) {
  const auto has_cache = [](const Node& node) {
    return node.type == kRounding || caches::is_update(node);
  };
  if (std::ranges::none_of(graph.nodes, has_cache)) return {};

  // The nodes that need no weights, and among them those that see nothing but indices.
  std::unordered_set<const Node*> light;
  std::unordered_set<const Node*> found;
  const auto is_light = [&](const Value* x) {
    if (x == nullptr || x->producer != nullptr) return x == nullptr || light.contains(x->producer);
    return !x->constant() || is_index(x) || x->constant().count() <= Fact::kMostElements;
  };
  const auto is_plain_index = [&](const Value* x) {
    return x == nullptr || (is_index(x) && (x->producer == nullptr || found.contains(x->producer)));
  };
  for (const Node& node : graph.nodes) {
    const bool measures = node.type == "Shape" || node.type == "Size";
    if (!measures && (!can_evaluate(node) || has_cache(node))) continue;
    if (measures || std::ranges::all_of(node.inputs, is_light)) light.insert(&node);
    if (measures || (std::ranges::all_of(node.inputs, is_plain_index) &&
                     std::ranges::all_of(node.outputs, is_index)))
      found.insert(&node);
  }
  // Masks are the only floats.
  for (const Node& node : std::views::reverse(graph.nodes)) {
    Values masks;
    if (node.type == kRounding)
      masks = {node.input(rounding::Mask), node.input(rounding::PaddedMask)};
    if (found.contains(&node) && node.type != "Shape" && node.type != "Size") masks = node.inputs;
    for (const Value* mask : masks) {
      if (mask != nullptr && light.contains(mask->producer)) found.insert(mask->producer);
    }
  }
  return found;
}

}  // namespace graphkiln::device
