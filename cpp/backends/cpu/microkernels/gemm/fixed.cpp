// The entries for products that may round both operands. There is one only where it beats float32.

#include "backends/cpu/microkernels/gemm/fixed_formats.h"
#include "backends/cpu/microkernels/gemm/fixed_tiles.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {
namespace {

// AVX-512 has as many pipes for float32's one instruction as for these two together.
#if defined(__x86_64__) && !defined(__AVX512F__)
constexpr MicroKernel k16 = fixed_kernel<Fixed16<false>>("fixed16");
const MicroKernelEntry fixed16(k16);
#endif

#ifdef __AVX2__
constexpr MicroKernel k8 = fixed_kernel<Fixed8InHalves>("fixed8");
constexpr MicroKernel kFused16 = fixed_kernel<Fixed16<true>>("fixed16-vnni", 1, Fused::is_present);
const MicroKernelEntry fixed8(k8), fused16(kFused16);
#endif

#if defined(__AVX2__) || defined(__aarch64__)
constexpr MicroKernel kFused8 = fixed_kernel<Fixed8>(
    kIsa == Isa::Baseline ? "fixed8-dotprod" : "fixed8-vnni", 1, Fused::is_present);
const MicroKernelEntry fused8(kFused8);
#endif

}  // namespace
}  // namespace graphkiln::cpu::GRAPHKILN_ISA
