#include "backends/cpu/microkernels/gemm/float_tiles.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {
namespace {

constexpr MicroKernel kF32 = float_kernel<float>("f32", Operands::F32xF32);
constexpr MicroKernel kBF16 = float_kernel<BFloat16>("bf16", Operands::F32xBF16);
constexpr MicroKernel kF16 = float_kernel<Float16>("f16", Operands::F32xF16);
const MicroKernelEntry f32(kF32), bf16(kBF16), f16(kF16);

#ifdef __AVX2__
// Zen converts float16 in pipes that do no multiply-adds, so it never pays to widen a slice first.
constexpr MicroKernel kZen = [] {
  MicroKernel kernel = float_kernel<Float16>("f16-zen", Operands::F32xF16, 1);
  kernel.has_features = []() -> bool { return __builtin_cpu_is("amd"); };
  kernel.most_direct_rows = INT64_MAX;
  return kernel;
}();
const MicroKernelEntry zen(kZen);
#endif

}  // namespace
}  // namespace graphkiln::cpu::GRAPHKILN_ISA
