#include "runtime/plan/schedule.h"

#include <algorithm>

#include "ops/attention/cache_update.h"
#include "ops/core/custom_ops.h"
#include "runtime/plan/order.h"

namespace graphkiln {
namespace {

// Only sizes known at load count, since a part is placed before its neighbours are bound.
void find_parts(const Schedule::Entry& concat, std::unordered_map<int, Schedule::Part>& parts) {
  const Node& node = *concat.node;
  const auto& shape = node.output()->fact.shape;
  if (!shape) return;
  const size_t axis = normalize_axis(node.attributes.get<int64_t>("axis"), shape->size());
  const auto is_sized = [&](const Value* value) {
    return value != nullptr && value->fact.shape && value->fact.shape->size() == shape->size() &&
           (*value->fact.shape)[axis].is_constant();
  };
  if (!is_sized(node.output()) || !std::ranges::all_of(node.inputs, is_sized)) return;
  int64_t offset = 0;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Value& value = *node.inputs[i];
    const int64_t length = (*value.fact.shape)[axis].value();
    if (value.producer != nullptr && value.exposures == 0) {
      parts.emplace(concat.inputs[i], Schedule::Part{concat.outputs[0], axis, offset, length,
                                                     (*shape)[axis].value()});
    }
    offset += length;
  }
}

}  // namespace

Schedule::Schedule(const Graph& graph, const RequestedOutputs& requested) {
  Values wanted = graph.outputs();
  if (requested.outputs) {
    std::ranges::fill(wanted, nullptr);
    for (const size_t index : *requested.outputs) wanted.at(index) = graph.outputs()[index];
  }
  std::unordered_set<const Node*> in_place;
  for (const auto& [output, input] : requested.state) {
    wanted.at(output) = graph.outputs()[output];
    State& held =
        state.emplace_back(output, input, find_cache(graph.inputs.at(input), wanted[output]));
    if (!held.cache) continue;
    for (Value* probe : probes_of(*held.cache)) {
      if (wanted.size() == graph.outputs().size() || wanted.back() != probe)
        wanted.push_back(probe);
      held.probes.push_back(wanted.size() - 1);
    }
    if (!grows_in_place(*held.cache, *graph.inputs[input])) continue;
    in_place.insert(held.cache->update);
    in_place.insert(held.cache->windows.begin(), held.cache->windows.end());
  }

  std::vector<int> slots(graph.value_count(), -1);
  entries.reserve(graph.nodes.size());
  const auto use = [&](const Values& used) {
    std::vector<int> numbers(used.size(), -1);
    for (size_t i = 0; i < used.size(); ++i) {
      if (used[i] == nullptr) continue;
      int& slot = slots[used[i]->number];
      if (slot < 0) {
        slot = static_cast<int>(values.size());
        values.push_back(used[i]);
        last_use.emplace_back();
      }
      last_use[slot] = entries.size();
      numbers[i] = slot;
    }
    return numbers;
  };
  inputs = use(graph.inputs);
  for (const State& held : state) {
    const Value& past = *graph.inputs[held.input];
    const Node* update = held.cache ? held.cache->update : nullptr;
    if ((past.uses() == 1 && past.exposures == 0 && is_custom(*past.users[0]->op)) ||
        (in_place.contains(update) && caches::is_update(*update)))
      consumed.insert(inputs[held.input]);
  }
  for (const Node* node : running_order(graph, wanted)) {
    Entry entry{node, use(node->inputs), use(node->outputs), in_place.contains(node)};
    if (node->type == "Concat" && !entry.in_place) find_parts(entry, parts);
    writes_caches |= entry.in_place || caches::is_update(*node);
    entries.push_back(std::move(entry));
  }
  outputs = use(wanted);
  resident.resize(graph.outputs().size());
  resident.resize(outputs.size(), true);
  for (const size_t output : requested.resident) resident.at(output) = true;
  for (const State& held : state) resident[held.output] = true;
  for (size_t i = 0; i < outputs.size(); ++i) stays[outputs[i]] |= resident[i];
}

}  // namespace graphkiln
