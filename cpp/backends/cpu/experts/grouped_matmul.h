#pragma once

#include "backends/cpu/gemm/packing.h"

namespace graphkiln::cpu {

// GroupedMatMul with packed weights. Its inputs are the rows, the weights, the groups [M, S] that
// each row selects, and a bias. The rows are [M, K], or [M, S, K] with one for each selection.
// They are rounded if the operands say so.
struct GroupedMatMul {
  static constexpr std::string_view kType = "graphkiln.GroupedMatMul";
  int64_t groups = 0;
  Packing weights;  // of one group: depth by columns

  void parameters(Parameters p) {
    p("groups", groups);
    weights.parameters(p);
  }
  void infer(Inference& rule) const;
  void bind(Binder& binder) const;
};

}  // namespace graphkiln::cpu
