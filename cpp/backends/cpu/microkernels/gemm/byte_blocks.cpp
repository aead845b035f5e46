#include "backends/cpu/microkernels/gemm/byte_blocks.h"

#include "backends/cpu/microkernels/vec.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

constexpr int kSize = ByteBlock::kSize, kHalf = ByteBlock::kHalf;
// Adding this leaves no room for a fraction, and the nearest integer in the low bits.
constexpr float kShift = 0x1.8p23F;

// Each lane has a block of its own.
GRAPHKILN_INLINE void quantize_lanes(const Vec (&x)[kSize], int64_t blocks, ByteBlock* to) {
  WordVec words[kSize / 4];
  Vec scales[2];
  Vec sum{};
  GRAPHKILN_UNROLL
  for (int first = 0; first < kSize; first += kHalf) {
    Vec most{};
    GRAPHKILN_UNROLL
    for (int k = first; k < first + kHalf; ++k) most = at_least(abs(x[k]), most);
    const Vec size = at_least(most, splat(0x1p-120F));  // so that `inverse` is finite
    const Vec inverse = INT8_MAX / size;
    Vec codes{};
    GRAPHKILN_UNROLL
    for (int k = first; k < first + kHalf; ++k) {
      const Vec shifted = x[k] * inverse + kShift;
      codes += shifted - kShift;
      words[k / 4] = (k % 4 > 0 ? words[k / 4] : WordVec{}) | (WordVec(shifted) & 255) << k % 4 * 8;
    }
    scales[first / kHalf] = most == 0 ? Vec{} : size / INT8_MAX;
    sum += codes * scales[first / kHalf];
  }
  for (int64_t b = 0; b < blocks; ++b) {
    GRAPHKILN_UNROLL
    for (int w = 0; w < kSize / 4; ++w) store_as<uint32_t>(to[b].codes + 4 * w, words[w][b]);
    to[b].scales[0] = scales[0][b];
    to[b].scales[1] = scales[1][b];
    to[b].sum = sum[b];
  }
}

[[gnu::flatten]] void quantize(const float* row, int64_t count, ByteBlock* to) {
  for (; count > 0; count -= kLanes * kSize, row += kLanes * kSize, to += kLanes) {
    Vec x[kSize];
    for (int k = 0; k < kSize; k += kLanes) {
      Vec square[kLanes];
      GRAPHKILN_UNROLL
      for (int b = 0; b < kLanes; ++b) {
        const int at = b * kSize + k;
        square[b] = at < count ? load(row + at, least(kLanes, count - at)) : Vec{};
      }
      transpose(square);
      GRAPHKILN_UNROLL
      for (int i = 0; i < kLanes; ++i) x[k + i] = square[i];
    }
    quantize_lanes(x, least(kLanes, (count + kSize - 1) / kSize), to);
  }
}

}  // namespace

template <>
ByteBlockRoutines built_for<ByteBlockRoutines, kIsa>() {
  return {quantize};
}

}  // namespace graphkiln::cpu
