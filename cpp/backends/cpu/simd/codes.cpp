#include "backends/cpu/simd/codes.h"

#include "backends/cpu/simd/bytes.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

constexpr int64_t kRowBytes = int64_t{kPanelVectors} * sizeof(Vec);
constexpr int64_t kPrefetchBytes = 2048;

// The `index`-th code of each word.
template <int Bits>
GRAPHKILN_INLINE Vec code(WordVec words, int index) {
#ifdef __AVX512F__
  if constexpr (Bits == 4) {
    const Vec values{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(words >> (Bits * index)), values);
  }
#endif
  return to_floats(IntVec(words << (32 - Bits * (index + 1))) >> (32 - Bits));
}

struct CodeBlock {
  const char* start;
  bool real_zeros;

  GRAPHKILN_INLINE Vec scale(int64_t v) const { return load_as(start + v * sizeof(Vec)); }
  GRAPHKILN_INLINE Vec zero(int64_t v) const {
    const auto* zeros = reinterpret_cast<const uint8_t*>(start + kRowBytes);
    return real_zeros ? load_as(zeros + v * sizeof(Vec))
                      : to_floats(load_bytes(zeros + v * kLanes) - kSignBit);
  }
  GRAPHKILN_INLINE const char* words() const {
    return start + kRowBytes + (real_zeros ? kRowBytes : kRowBytes / 4);
  }
};

template <int Bits>
[[gnu::flatten]] void multiply(const CodePanel& given, const float* x, const Finish& finish,
                               float* y, int64_t columns) {
  constexpr int kCodes = 32 / Bits;
  const CodePanel panel = given;
  Vec totals[kPanelVectors] = {};
  CodeBlock block{panel.data, panel.real_zeros};
  for (int64_t first = 0; first < panel.depth; first += panel.block) {
    const int64_t count = least(panel.block, panel.depth - first);
    Vec sums[2][kPanelVectors] = {};  // two, to hide the latency of an addition
    const char* row = block.words();
    for (const float* at = x + first; at < x + first + count; at += kCodes, row += kRowBytes) {
      WordVec words[kPanelVectors];
      GRAPHKILN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        words[v] = load_as<WordVec>(row + v * sizeof(Vec));
        if (v * sizeof(Vec) % 64 == 0) __builtin_prefetch(row + v * sizeof(Vec) + kPrefetchBytes);
      }
      GRAPHKILN_UNROLL
      for (int i = 0; i < kCodes; ++i) {
        GRAPHKILN_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[i % 2][v] += at[i] * code<Bits>(words[v], i);
      }
    }
    Vec x_sums{};
    for_vectors(count, [&](int64_t k, int64_t lanes) { x_sums += load(x + first + k, lanes); });
    const float x_sum = sum_lanes(x_sums);
    GRAPHKILN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v)
      totals[v] += (sums[0][v] + sums[1][v] - block.zero(v) * x_sum) * block.scale(v);
    block.start += panel.block_bytes;
  }
  GRAPHKILN_UNROLL
  for (int64_t v = 0; v < kPanelVectors; ++v) {
    const int64_t lanes = least(kLanes, columns - v * kLanes);
    if (lanes > 0) store(y + v * kLanes, finished(totals[v], finish, 0, v * kLanes, lanes), lanes);
  }
}

template <int Bits>
[[gnu::flatten]] void widen(const CodePanel& given, int64_t first, int64_t count, float* to) {
  constexpr int kCodes = 32 / Bits;
  constexpr int64_t kWidth = int64_t{kPanelVectors} * kLanes;
  const CodePanel panel = given;
  for (int64_t k = first; k < first + count;) {
    const CodeBlock block{panel.data + k / panel.block * panel.block_bytes, panel.real_zeros};
    const char* row = block.words() + k % panel.block / kCodes * kRowBytes;
    const int64_t end = least(first + count, (k / panel.block + 1) * panel.block);
    for (; k < end; k += kCodes, row += kRowBytes, to += kCodes * kWidth) {
      for (int64_t v = 0; v < kPanelVectors; ++v) {
        __builtin_prefetch(row + v * sizeof(Vec) + kPrefetchBytes);
        const auto words = load_as<WordVec>(row + v * sizeof(Vec));
        const Vec zero = block.zero(v);
        const Vec scale = block.scale(v);
        GRAPHKILN_UNROLL
        for (int i = 0; i < kCodes; ++i)
          store(to + i * kWidth + v * kLanes, (code<Bits>(words, i) - zero) * scale);
      }
    }
  }
}

}  // namespace

template <>
CodeRoutines CodeRoutines::built_for<kIsa>() {
  return {{cpu::multiply<4>, cpu::multiply<8>}, {cpu::widen<4>, cpu::widen<8>}};
}

}  // namespace graphkiln::cpu
