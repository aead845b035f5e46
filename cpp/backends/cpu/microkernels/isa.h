#pragma once

#include <cstdint>

#include "base/lazily.h"

namespace graphkiln::cpu {

// Baseline is SSE2 on x86-64 and NEON on AArch64.
enum class Isa : uint8_t { Baseline, Avx2, Avx512 };

// The best that this processor has, capped by GRAPHKILN_MAX_ISA.
Isa active_isa();

// A table of vectorized routines. Its source in this folder specializes this.
template <class Table, Isa>
Table built_for();

// The table's build for the active instruction set.
template <class Table>
const Table& routines() {
  return lazily([] {
#ifdef __x86_64__
    if (active_isa() == Isa::Avx512) return built_for<Table, Isa::Avx512>();
    if (active_isa() == Isa::Avx2) return built_for<Table, Isa::Avx2>();
#endif
    return built_for<Table, Isa::Baseline>();
  });
}

}  // namespace graphkiln::cpu
