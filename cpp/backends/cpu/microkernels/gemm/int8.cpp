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
        sums[r][v] += pair_sums(ShortVec(both), ShortVec{} + 1);
        asm volatile("" : "+v"(sums[r][v]));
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

[[gnu::flatten]] void multiply_channels(const Tiles& given) {
  constexpr int kRows = 4;
  const Tiles tiles = given;
  const int64_t stride = padded(tiles.columns) * kWordBytes;
  alignas(Vec) Band band;
  for (int64_t row = 0; row < tiles.rows; row += kRows) {
    const int64_t last = least(kRows, tiles.rows - row) - 1;
    const int64_t within = row % kBandRows;
    for_vectors(tiles.columns, [&](int64_t c, int64_t lanes) {
      WordVec sums[kRows] = {};
      for (int64_t tap = 0; tap < tiles.taps; ++tap) {
        const auto weights = load_as<WordVec>(tiles.b + (2 + tap) * stride + c * kWordBytes);
        const void* const* a = tiles.a + tap * tiles.rows + row;
        GRAPHKILN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const auto* pixel = static_cast<const uint8_t*>(a[least(r, last)]);
          const auto x = WordVec(load_bytes(pixel + tiles.column + c, lanes));
#ifdef __SSE2__
          sums[r] += pair_sums(ShortVec(x), ShortVec(weights));  // quicker than in 32 bits
#else
          sums[r] += x * weights;
#endif
        }
      }
      GRAPHKILN_UNROLL
      for (int r = 0; r < kRows; ++r) store_as(band[within + r] + c, sums[r]);
    });
    if (within + kRows == kBandRows || row + kRows >= tiles.rows)
      store_band(given, band, row - within, within + last + 1, 0);
  }
}

constexpr MicroKernel kDepthwise{.name = "int8-depthwise",
                                 .operands = Operands::U8xI8Depthwise,
                                 .isa = kIsa,
                                 .rows = 4,
                                 .columns = kTileColumns,
                                 .lanes = kLanes,
                                 .weight_bits = 32,
                                 .speed = 4,
                                 .panel_bytes = int8_panel_bytes,
                                 .pack = pack_int8<true>,
                                 .multiply = multiply_channels};
const MicroKernelEntry depthwise(kDepthwise);

}  // namespace
}  // namespace graphkiln::cpu::GRAPHKILN_ISA
