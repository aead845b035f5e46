#include "backends/cpu/backend.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "backends/cpu/fusion.h"
#include "backends/cpu/halves.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/packed_once.h"
#include "backends/cpu/simd/isa.h"
#include "optimizer/simplify.h"
#include "optimizer/steering.h"

namespace graphkiln::cpu {
namespace {

constexpr std::array<std::string_view, 3> kIsaNames{"baseline", "avx2", "avx512"};

const NamedPass widening{"widen-float16"}, fusing{"fuse-elementwise"};

using KernelTable = std::map<std::string_view, std::map<int, bool (*)(Binder&), std::greater<>>>;

KernelTable& kernels() {
  // Never destroyed: other threads may still be running at exit.
  static auto& table = *new KernelTable;
  return table;
}

RuleSet& lowerings(Pass pass) {
  static std::array<RuleSet, 2> passes;
  return passes.at(static_cast<size_t>(pass));
}

Isa best_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::Baseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? Isa::Avx512 : Isa::Avx2;
#else
  return Isa::Baseline;
#endif
}

void lower_with_bodies(Graph& graph) {
  for (const Pass pass : {Pass::Regions, Pass::Nodes}) {
    rewrite(graph, [&](Node& node) { return lowerings(pass).apply(graph, node); });
  }
  if (is_enabled(fusing.name)) fuse_elementwise(graph);
  for (const Node& node : graph.nodes) {
    for (Graph* body : node.bodies()) lower_with_bodies(*body);
  }
}

class CpuBackend final : public Backend {
 public:
  void lower(Graph& graph) const override {
    if (is_enabled(widening.name) && widen_halves(graph)) simplify(graph);
    const PackingScope scope;
    lower_with_bodies(graph);
  }

  bool bind(Binder& binder) const override {
    const auto found = kernels().find(binder.node().type);
    return found != kernels().end() && std::ranges::any_of(found->second, [&](const auto& kernel) {
             return kernel.second(binder);
           });
  }

  bool joins() const override { return true; }
};

}  // namespace

Kernels::Kernels(std::initializer_list<Kernel> added) {
  for (const auto& [type, bind, priority] : added)
    require(kernels()[type].emplace(priority, bind).second, type, " has two equal kernels");
}

Lowerings::Lowerings(Pass pass, std::initializer_list<Rule> rules) { lowerings(pass).add(rules); }

Ints channels_last(size_t rank) {
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Isa active_isa() {
  return lazily([] {
    const char* cap = std::getenv("GRAPHKILN_MAX_ISA");
    if (cap == nullptr || *cap == 0) return best_isa();
    const auto* named = std::ranges::find(kIsaNames, cap);
    if (named == kIsaNames.end()) {
      raise(Fault::Input,
            cat("GRAPHKILN_MAX_ISA is ", quote(cap), ", but must be baseline, avx2 or avx512"));
    }
    return std::min(best_isa(), static_cast<Isa>(named - kIsaNames.begin()));
  });
}

std::shared_ptr<const Backend> backend() {
  active_isa();  // a bad cap fails here, not in some kernel
  return std::make_shared<const CpuBackend>();
}

std::string_view instruction_set() { return kIsaNames.at(static_cast<size_t>(active_isa())); }

}  // namespace graphkiln::cpu
