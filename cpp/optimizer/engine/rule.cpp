#include "optimizer/engine/rule.h"

#include <algorithm>
#include <cstdlib>

#include "base/system/cancellation.h"
#include "optimizer/engine/options.h"

namespace graphkiln {

namespace {

// A rule that fails costs only speed, so users are spared the error. Tests are not.
void report_failure(std::string_view rule, const Node& node, const Error& error) {
  const char* checks = std::getenv("GRAPHKILN_CHECK_RULES");
  if (checks == nullptr || std::string_view(checks) != "1") return;
  throw std::logic_error(cat("rule ", quote(rule), " failed at ", node.origin, ": ", error.what()));
}

}  // namespace

void RuleSet::add(const std::vector<Rule>& rules) {
  const auto order = [](const Entry& entry) { return std::pair(-entry.priority, entry.name); };
  for (const Rule& rule : rules) {
    rule_names().emplace(rule.name);
    for (const std::string& text : rule.patterns) {
      Entry entry{rule.name, rule.priority, Pattern(text), rule.replace};
      std::vector<Entry>& rivals = entries_[entry.pattern.root()];
      rivals.insert(std::ranges::upper_bound(rivals, order(entry), {}, order), std::move(entry));
    }
  }
}

bool RuleSet::apply(Graph& graph, Node& node) const {
  const auto found = entries_.find(node.type);
  return found != entries_.end() && std::ranges::any_of(found->second, [&](const Entry& rule) {
           const auto replace = [&](const Match& match) {
             Builder builder(graph, node);
             Value* result = nullptr;
             try {
               result = rule.replace(builder, match);
             } catch (const Error& error) {
               if (error.fault() == Fault::Resource) throw;
               report_failure(rule.name, node, error);
             }
             if (result != nullptr) builder.replace(result);
             return result != nullptr;
           };
           return attempt(rule.name, graph, node,
                          [&] { return rule.pattern.match(node.output(), replace); });
         });
}

RuleSet& simplifications() {
  static RuleSet rules;
  return rules;
}

bool rewrite(Graph& graph, FunctionRef<bool(Node&)> visit) {
  bool changed = false;
  for (auto next = graph.nodes.begin(); next != graph.nodes.end();) {
    check_cancelled();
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
