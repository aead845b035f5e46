#pragma once

#include "backends/cpu/registry.h"

namespace graphkiln::cpu {

// Its inputs are queries, transposed keys, values and perhaps a mask.
struct Attention {
  static constexpr std::string_view kType = "graphkiln.Attention";
  float scale = 1;
  bool zero_for_nan = false;  // weights of NaN become zero, as the model's own guard has it

  void parameters(Parameters p) {
    p("scale", scale);
    p("zero_for_nan", zero_for_nan);
  }
  void infer(Inference& rule) const;
  void bind(Binder& binder) const;
};

}  // namespace graphkiln::cpu
