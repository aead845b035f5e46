#include "optimizer/rule.h"

#include "base/watch.h"
#include "optimizer/steering.h"

namespace graphkiln {

void RuleSet::add(const std::vector<Rule>& rules) {
  for (const Rule& rule : rules) {
    for (const std::string& text : rule.patterns) {
      const Pattern pattern(text);
      rule_names().emplace(rule.name);
      entries_.emplace(pattern.root(), Entry{rule.name, pattern, rule.replace});
    }
  }
}

bool RuleSet::apply(Graph& graph, Node& node) const {
  for (auto [entry, end] = entries_.equal_range(node.type); entry != end; ++entry) {
    const auto replace = [&, &rule = entry->second](const Match& match) {
      Builder builder(graph, node);
      Value* result = nullptr;
      try {
        result = rule.replace(builder, match);
      } catch (const Error& error) {
        // The nodes as they stand will report what is wrong with them, if they ever run.
        if (error.fault() == Fault::Resource) throw;
      }
      if (result != nullptr) builder.replace(result);
      return result != nullptr;
    };
    const auto match = [&] { return entry->second.pattern.match(node.output(), replace); };
    if (attempt(entry->second.name, graph, node, match)) return true;
  }
  return false;
}

RuleSet& simplifications() {
  static RuleSet rules;
  return rules;
}

bool rewrite(Graph& graph, FunctionRef<bool(Node&)> visit) {
  bool changed = false;
  for (auto next = graph.nodes.begin(); next != graph.nodes.end();) {
    Watch::check();
    Node& node = *next;
    const auto previous = next == graph.nodes.begin() ? graph.nodes.end() : std::prev(next);
    const bool replaced = !node.erased && visit(node);
    const auto first_added =
        previous == graph.nodes.end() ? graph.nodes.begin() : std::next(previous);
    graph.erase_if_unused(node);
    for (auto added = first_added; added != next; ++added) graph.erase_if_unused(*added);
    next = replaced ? first_added : std::next(next);
    changed |= replaced;
  }
  graph.sweep();
  return changed;
}

}  // namespace graphkiln
