#include "backends/device/lowering.h"

#include <algorithm>

namespace graphkiln::device {
namespace {

std::map<std::string_view, Lowering>& registry() {
  static std::map<std::string_view, Lowering> lowerings;
  return lowerings;
}

// Returns false if the node has no lowering, or one that refuses it or cannot tell yet.
bool rehearse(Emitter& e) {
  const Lowering* lowering = find_lowering(e.node.type);
  if (lowering == nullptr) return false;
  try {
    follow(*lowering, e);
  } catch (const Emitter::UnknownRank&) {
    return false;
  } catch (const Error&) {
    return false;
  }
  return e.missing().empty();
}

}  // namespace

Lowerings::Lowerings(std::initializer_list<Lowering> lowerings) {
  for (const Lowering& lowering : lowerings) registry().emplace(lowering.name, lowering);
}

const Lowering* find_lowering(std::string_view name) {
  const auto found = registry().find(name);
  return found != registry().end() ? &found->second : nullptr;
}

void follow(const Lowering& lowering, Emitter& e) {
  const bool widens_first = lowering.precise && is(e.fact(0).dtype, Floats);
  const auto emit = [&](size_t attempt) {
    e.widens = widens_first == (attempt == 0);
    lowering.emit(e);
    return true;
  };
  emit(e.first_possible(2, emit));
}

bool can_lower(const Findings& findings, const Node& node) {
  Emitter rehearsal(findings, node);
  return rehearse(rehearsal);
}

std::set<std::string> operators_for(const Findings& findings, const Graph& graph) {
  // Rehearsals leave out the copies, and InfiniOps' Sub takes no integers, so those need a Mul.
  std::set<std::string> names{"Add", "Copy", "IndexSelect", "Mul"};
  const auto is_settled = [](const Value* value) { return value->fact.elements.has_value(); };
  for (const Node& node : graph.nodes) {
    for (const Graph* body : node.bodies()) names.merge(operators_for(findings, *body));
    if (std::ranges::all_of(node.outputs, is_settled)) continue;
    Emitter rehearsal(findings, node);
    rehearsal.takes_every_route = true;
    rehearse(rehearsal);
    names.insert(rehearsal.called().begin(), rehearsal.called().end());
  }
  return names;
}

}  // namespace graphkiln::device
