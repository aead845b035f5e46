#pragma once

#include "backends/cpu/simd/isa.h"

namespace graphkiln::cpu {

// Conversions between float16 and float32. They are null where no instruction does that.
struct HalfRoutines {
  using Convert = void (*)(const void* from, void* to, int64_t count);
  Convert widen, narrow;

  template <Isa>
  static HalfRoutines built_for();
};

}  // namespace graphkiln::cpu
