#include "backends/cpu/microkernels/gemm/byte_blocks.h"

#include "backends/cpu/microkernels/vec.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

constexpr int kSize = ByteBlock::kSize;
// The largest element of a block becomes 127 or one of the next codes, whichever rounds best.
constexpr int kCandidates = 4;
// Adding this leaves no room for a fraction, and the nearest integer in the low bits.
constexpr float kShift = 0x1.8p23F;

// Each lane has a block of its own.
GRAPHKILN_INLINE void quantize_lanes(const Vec (&x)[kSize], int64_t blocks, ByteBlock* to) {
  Vec most{};
  for (const Vec value : x) most = at_least(abs(value), most);
  const Vec size = at_least(most, splat(0x1p-120F));  // so that `inverse` is finite

  const auto top = [](int candidate) { return static_cast<float>(INT8_MAX - candidate); };
  const Vec unit = 1 / size;
  Vec errors[kCandidates] = {};
  for (const Vec value : x) {
    GRAPHKILN_UNROLL
    for (int i = 0; i < kCandidates; ++i) {
      const Vec inverse = unit * top(i);
      const Vec error = value * inverse - ((value * inverse + kShift) - kShift);
      errors[i] += error * error;
    }
  }
  Vec best = splat(top(0));
  Vec least_error = splat(INFINITY);
  GRAPHKILN_UNROLL
  for (int i = 0; i < kCandidates; ++i) {
    const Vec error = errors[i] * (1 / (top(i) * top(i)));
    best = error < least_error ? splat(top(i)) : best;
    least_error = at_most(least_error, error);
  }

  const Vec inverse = unit * best;
  WordVec words[kSize / 4];
  WordVec sum{};
  for (int w = 0; w < kSize / 4; ++w) {
    words[w] = WordVec{};
    GRAPHKILN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const WordVec code = WordVec(x[4 * w + i] * inverse + kShift) - WordVec(splat(kShift));
      sum += code;
      words[w] |= (code & 255) << 8 * i;
    }
  }
  // An element that is not finite has made the errors NaN.
  const Vec scale = errors[0] != errors[0] ? errors[0] : most == 0 ? Vec{} : size / best;
  const Vec real_sum = __builtin_convertvector(IntVec(sum), Vec);
  for (int64_t b = 0; b < blocks; ++b) {
    GRAPHKILN_UNROLL
    for (int w = 0; w < kSize / 4; ++w) store_as<uint32_t>(to[b].codes + 4 * w, words[w][b]);
    to[b].scale = scale[b];
    to[b].sum = real_sum[b];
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
