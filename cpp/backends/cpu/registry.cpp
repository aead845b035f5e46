#include "backends/cpu/registry.h"

#include <algorithm>

#include "optimizer/engine/options.h"

namespace graphkiln::cpu {
namespace {

struct Registry {
  RuleSet region_rules, node_rules;
  std::map<std::string_view, std::map<int, bool (*)(Binder&), std::greater<>>> kernels;
  std::map<std::string_view, std::string_view> rules;  // by type

  void add(const Kernel& kernel) {
    if (!kernel.rule.empty()) rules[kernel.type] = NamedPass(kernel.rule).name;
    require(kernels[kernel.type].emplace(kernel.priority, kernel.bind).second, kernel.type,
            " has two kernels of one priority");
  }
};

Registry& registry() {
  // Never destroyed: other threads may still be running at exit.
  static auto& instance = *new Registry;
  return instance;
}

}  // namespace

Registration::Registration(const Entries& entries) {
  for (const auto& [op, bind] : entries.nodes) {
    const Operators added{op};
    registry().add({op.name, bind});
  }
  registry().region_rules.add(entries.region_rules);
  registry().node_rules.add(entries.node_rules);
  for (const Kernel& kernel : entries.kernels) registry().add(kernel);
}

void apply_lowering_rules(Graph& graph) {
  for (const RuleSet* rules : {&registry().region_rules, &registry().node_rules})
    rewrite(graph, [&](Node& node) { return rules->apply(graph, node); });
}

bool has_tuned_kernel(std::string_view type) {
  const auto found = registry().rules.find(type);
  return found != registry().rules.end() && is_enabled(found->second);
}

bool bind_tuned_kernel(Binder& binder) {
  const auto found = registry().kernels.find(binder.node().type);
  const auto takes = [&](const auto& kernel) { return kernel.second(binder); };
  return found != registry().kernels.end() && std::ranges::any_of(found->second, takes);
}

void expect_type(Inference& rule, size_t input, DType dtype) {
  const Fact& fact = rule.in(input);
  require(fact.dtype == dtype || (fact.dtype == DType::Undefined && !fact.shape), "its input ",
          input, " cannot have type ", fact.dtype);
}

}  // namespace graphkiln::cpu
