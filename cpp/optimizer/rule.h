#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/builder.h"
#include "optimizer/pattern.h"

namespace graphkiln {

// Where a pattern matches, `replace` builds an equal value, or returns null to decline.
struct Rule {
  std::string_view name;
  std::vector<std::string> patterns;
  Value* (*replace)(Builder&, const Match&);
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
    Pattern pattern;
    Value* (*replace)(Builder&, const Match&);
  };
  std::multimap<std::string, Entry> entries_;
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
