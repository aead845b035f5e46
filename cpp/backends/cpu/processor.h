#pragma once

#include <string_view>
#include <vector>

#include "backends/cpu/microkernels/gemm/micro_kernel.h"

// What this machine has, and the kernels that follow from it.
namespace graphkiln::cpu {

// "avx512", "avx2" or "baseline".
std::string_view instruction_set();

// The entries that can run here.
std::vector<const MicroKernel*> usable_micro_kernels();
// The one for these operands that GRAPHKILN_MICRO_KERNELS names, or else that of highest priority.
const MicroKernel& micro_kernel(Operands operands);
bool has_micro_kernel(Operands operands);

// The data caches that one core reads, in bytes.
struct Caches {
  int64_t l1 = 32 << 10, l2 = 512 << 10, l3 = 32 << 20;
};
const Caches& caches();

}  // namespace graphkiln::cpu
