#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/core/builder.h"
#include "optimizer/engine/pattern.h"

namespace graphkiln {

// Where a pattern matches, `replace` builds an equal value, or returns null to decline.
struct Rule {
  std::string_view name;
  std::vector<std::string> patterns;
  Value* (*replace)(Builder&, const Match&);
  // Of the rules that match one node, the highest is tried first. Equal ones go by name.
  int priority = 0;
};

// Rules, indexed by the operator at their root.
class RuleSet {
 public:
  void add(const std::vector<Rule>& rules);
  // Replaces the node's result by the first rule that applies. New nodes go ahead of it.
  bool apply(Graph& graph, Node& node) const;

 private:
  struct Entry {
    std::string_view name;
    int priority;
    Pattern pattern;
    Value* (*replace)(Builder&, const Match&);
  };
  std::map<std::string, std::vector<Entry>> entries_;  // in the order of trying
};

// The rules that suit every backend and leave plain ONNX. A static `Simplifications` adds to them.
RuleSet& simplifications();
struct Simplifications {
  Simplifications(std::initializer_list<Rule> rules) { simplifications().add(rules); }
};

// Calls `visit` on each node in order, and next on any nodes that it adds ahead of that one.
// `visit` returns whether it replaced the node. Returns whether any was.
bool rewrite(Graph& graph, FunctionRef<bool(Node&)> visit);

}  // namespace graphkiln
