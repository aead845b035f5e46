#include "backends/cpu/backend.h"

#include "backends/cpu/elementwise/float16.h"
#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/elementwise/quantized_program.h"
#include "backends/cpu/gemm/rounding.h"
#include "backends/cpu/processor.h"
#include "backends/cpu/weight_cache.h"
#include "optimizer/engine/options.h"
#include "optimizer/fusion/attention.h"
#include "optimizer/simplify.h"
#include "runtime/plan/caches.h"

namespace graphkiln::cpu {
namespace {

const NamedPass widening{"widen-float16"}, fusing{"fuse-elementwise"};

void lower_with_bodies(Graph& graph) {
  fuse_attention(graph);
  apply_lowering_rules(graph);
  if (is_enabled(fusing.name)) fuse_elementwise(graph);
  fuse_quantization(graph);
  roughen_epilogues(graph);
  for (const Node& node : graph.nodes) {
    for (Graph* body : node.bodies()) lower_with_bodies(*body);
  }
}

class CpuBackend final : public Backend {
 public:
  bool keeps_whole(const Node& node) const override { return has_tuned_kernel(node.type); }

  void lower(Graph& graph) const override {
    if (is_enabled(widening.name) && widen_float16(graph)) simplify(graph);
    const WeightCache cache(extends_cache(graph));
    lower_with_bodies(graph);
  }

  bool bind(Binder& binder) const override { return bind_tuned_kernel(binder); }
  bool concatenates_in_place() const override { return true; }
};

}  // namespace

std::shared_ptr<const Backend> backend() {
  micro_kernel(
      Operands::F32xF32);  // a bad choice in the environment fails here, not in some kernel
  return std::make_shared<const CpuBackend>();
}

}  // namespace graphkiln::cpu
