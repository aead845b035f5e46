#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "base/function_ref.h"
#include "graph/graph.h"

namespace graphkiln {

using Names = std::set<std::string, std::less<>>;

// The narrowest arithmetic that a product may use. `AsFile` leaves that to the model.
enum class Precision { AsFile, Bits32, Bits16, Bits8 };

// The caller's say in the optimizing that this thread does while the object lives.
class OptimizerOptions {
 public:
  explicit OptimizerOptions(Names disabled);
  OptimizerOptions(const OptimizerOptions&) = delete;
  OptimizerOptions& operator=(const OptimizerOptions&) = delete;
  ~OptimizerOptions();

  Names disabled;
  // Tried on each node ahead of the built-in simplifications. Returns whether it replaced the node.
  std::function<bool(Graph&, Node&)> own_rules;
  std::map<std::string, size_t, std::less<>> applied;  // how often each rule replaced a node
  Precision precision = Precision::AsFile;
  std::map<std::string, Precision> layer_precisions;  // the exceptions, by `Node::origin`

 private:
  OptimizerOptions* outer_;
};

// Every built-in rule and pass.
Names& rule_names();
// A static `NamedPass` lists a pass that is not a pattern rule.
struct NamedPass {
  NamedPass(std::string_view name) : name(name) { rule_names().emplace(name); }
  std::string_view name;
};

Precision precision_of(const Node& node);

bool is_enabled(std::string_view name);
// Calls `replace` unless the rule is switched off. If that returns true, the nodes that it added
// ahead of `node` are marked as the rule's.
bool attempt(std::string_view rule, Graph& graph, Node& node, FunctionRef<bool()> replace);
bool apply_own_rules(Graph& graph, Node& node);

}  // namespace graphkiln
