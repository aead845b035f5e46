// The 8-bit micro-kernels.

#include "backends/cpu/microkernels/gemm/int8_tiles.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

namespace graphkiln::cpu::GRAPHKILN_ISA {
namespace {

using ShortVec [[gnu::vector_size(4 * kLanes)]] = int16_t;
using UnsignedShortVec [[gnu::vector_size(4 * kLanes)]] = uint16_t;

// Adds neighbouring products of 16-bit numbers. Off x86, each product must fit 16 bits too.
GRAPHKILN_INLINE WordVec pair_sums(ShortVec a, ShortVec b) {
#if defined(__AVX512F__)
  return WordVec(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return WordVec(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return WordVec(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto products = WordVec(a * b);
  return WordVec((IntVec(products << 16) >> 16) + (IntVec(products) >> 16));
#endif
}

// The even bytes and then the odd ones, in 16 bits each.
struct Widened {
  static constexpr int kParts = 2, kShift = 0;
  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b, int part) {
    const auto left = part == 0 ? UnsignedShortVec(a) & 255 : UnsignedShortVec(a) >> 8;
    const auto right = part == 0 ? UnsignedShortVec(b) << 8 : UnsignedShortVec(b);
    sum += pair_sums(ShortVec(left), ShortVec(right) >> 8);
  }
};

#ifdef __AVX2__
// Saturates on a pair of weights beyond `kLargestPair`.
struct Paired {
  using Safe = Widened;
  static constexpr int kParts = 1, kShift = 0;
  GRAPHKILN_INLINE static UnsignedShortVec pairs(WordVec a, WordVec b) {
#ifdef __AVX512F__
    return UnsignedShortVec(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#else
    return UnsignedShortVec(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#endif
  }
  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b, int) {
    sum += pair_sums(ShortVec(pairs(a, b)), ShortVec{} + 1);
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
        const auto both = pairs(first, load_as<WordVec>(b + v * sizeof(WordVec))) +
                          pairs(second, load_as<WordVec>(b + (Vectors + v) * sizeof(WordVec)));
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

// One instruction that only some processors have. It is in assembly so that the compiler, which is
// not told of the extension, cannot use it elsewhere.
#if defined(__AVX2__) || defined(__aarch64__)
struct Fused {
  static constexpr int kParts = 1, kShift = kIsa == Isa::Baseline ? kSignBit : 0;
  GRAPHKILN_INLINE static void add(WordVec& sum, WordVec a, WordVec b, int) {
    WordVec result = sum;
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
#elif defined(__AVX2__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(result) : "x"(a), "x"(b));
#else
    asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b"
        : "+w"(result)
        : "w"(a ^ 0x80808080), "w"(b));
#endif
    sum = result;
  }

  static bool is_present() {
#if defined(__AVX512F__)
    return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX2__)
    return __builtin_cpu_supports("avxvnni");
#else
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  }
};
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
