// The 8-bit micro-kernels.

#include "backends/cpu/microkernels/gemm/dots.h"
#include "backends/cpu/microkernels/gemm/int8_tiles.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {
namespace {

#ifdef __AVX2__
// Saturates on a pair of weights beyond `kLargestPair`.
struct Paired {
  using Safe = Widened;
  static constexpr int kParts = 1, kShift = 0;
  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b, int) {
    sum += pair_sums(ShortVec(byte_pair_sums(a, b)), ShortVec{} + 1);
  }
  // With one widening between them.
  template <int Rows, int Vectors>
  GRAPHKILN_INLINE static void add_two(WordVec (&sums)[Rows][Vectors], const uint8_t* (&a)[Rows],
                                       int64_t k, const char*& b) {
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      asm volatile("" : "+r"(b));  // no registers are left for the weights
      const WordVec first = WordVec{} + load_as<uint32_t>(a[r] + k);
      const WordVec second = WordVec{} + load_as<uint32_t>(a[r] + k + kWordBytes);
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const auto both =
            byte_pair_sums(first, load_as<WordVec>(b + v * sizeof(WordVec))) +
            byte_pair_sums(second, load_as<WordVec>(b + (Vectors + v) * sizeof(WordVec)));
        WordVec sum = sums[r][v] + pair_sums(ShortVec(both), ShortVec{} + 1);
        asm volatile("" : "+v"(sum));
        sums[r][v] = sum;
      }
    }
  }
};
constexpr MicroKernel kPlain = int8_kernel<Paired>("int8");
#else
constexpr MicroKernel kPlain = int8_kernel<Widened>("int8");
#endif
const MicroKernelEntry plain(kPlain);

#if defined(__AVX2__) || defined(__aarch64__)
constexpr MicroKernel kFused =
    int8_kernel<Fused>(kIsa == Isa::Baseline ? "int8-dotprod" : "int8-vnni", 1, Fused::is_present);
const MicroKernelEntry fused(kFused);
#endif

}  // namespace
}  // namespace graphkiln::cpu::GRAPHKILN_ISA
