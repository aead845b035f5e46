#pragma once

// What the micro-kernels share.

#include "backends/cpu/microkernels/gemm/micro_kernel.h"
#include "backends/cpu/microkernels/vec.h"

// An operand of `asm` that keeps the compiler from moving arithmetic past it.
#ifdef __x86_64__
#define GRAPHKILN_PINNED "+v"
#else
#define GRAPHKILN_PINNED "+w"
#endif

namespace graphkiln::cpu::GRAPHKILN_ISA {

// The tile that fills the registers, with room for its operands.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr int64_t kTileColumns = int64_t{kTileVectors} * kLanes;

GRAPHKILN_INLINE int64_t padded(int64_t columns) { return (columns + kLanes - 1) & -kLanes; }

// The stream for a tile of so many steps. The next tile gets the other, or goes on with this one.
GRAPHKILN_INLINE Prefetch::Stream take_stream(Prefetch& prefetch, int64_t steps) {
  const Prefetch::Stream taken = prefetch.now;
  const Prefetch::Stream rest{taken.at + taken.step * steps, taken.step};
  prefetch = prefetch.other.at != nullptr ? Prefetch{prefetch.other, rest} : Prefetch{rest};
  return taken;
}

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
