#include "optimizer/engine/options.h"

namespace graphkiln {
namespace {

thread_local OptimizerOptions* current = nullptr;

}  // namespace

OptimizerOptions::OptimizerOptions(Names disabled)
    : disabled(std::move(disabled)), outer_(std::exchange(current, this)) {}

OptimizerOptions::~OptimizerOptions() { current = outer_; }

Names& rule_names() {
  static Names names;
  return names;
}

Precision precision_of(const Node& node) {
  if (current == nullptr) return Precision::AsFile;
  const auto found = current->layer_precisions.find(node.origin);
  return found == current->layer_precisions.end() ? current->precision : found->second;
}

bool is_enabled(std::string_view name) {
  return current == nullptr || !current->disabled.contains(name);
}

bool attempt(std::string_view rule, Graph& graph, Node& node, FunctionRef<bool()> replace) {
  if (!is_enabled(rule)) return false;
  const bool first = node.position == graph.nodes.begin();
  const auto previous = first ? node.position : std::prev(node.position);
  if (!replace()) return false;
  for (auto added = first ? graph.nodes.begin() : std::next(previous); added != node.position;
       ++added) {
    added->rule = rule;
  }
  if (current != nullptr) ++current->applied[std::string(rule)];
  return true;
}

bool apply_own_rules(Graph& graph, Node& node) {
  return current != nullptr && current->own_rules && current->own_rules(graph, node);
}

}  // namespace graphkiln
