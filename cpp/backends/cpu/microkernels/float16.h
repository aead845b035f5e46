#pragma once

#include "backends/cpu/microkernels/isa.h"

namespace graphkiln::cpu {

struct Float16Routines {
  // To float32 and back.
  struct Casts {
    using Cast = void (*)(const void* from, void* to, int64_t count);
    Cast widen, narrow;
  } float16, bfloat16;

  template <Isa>
  static Float16Routines built_for();
};

}  // namespace graphkiln::cpu
