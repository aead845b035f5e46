#pragma once

#include <cstdint>

#include "base/lazily.h"

namespace graphkiln::cpu {

// Baseline is SSE2 on x86-64 and NEON on AArch64.
enum class Isa : uint8_t { Baseline, Avx2, Avx512 };

// The best that this processor has, capped by GRAPHKILN_MAX_ISA.
Isa active_isa();

// A table of vectorized routines in its build for the active instruction set. The table declares
// `template <Isa> static Table built_for()`, and its source in this folder specializes that.
template <class Table>
const Table& routines() {
  return lazily([] {
#ifdef __x86_64__
    if (active_isa() == Isa::Avx512) return Table::template built_for<Isa::Avx512>();
    if (active_isa() == Isa::Avx2) return Table::template built_for<Isa::Avx2>();
#endif
    return Table::template built_for<Isa::Baseline>();
  });
}

}  // namespace graphkiln::cpu
