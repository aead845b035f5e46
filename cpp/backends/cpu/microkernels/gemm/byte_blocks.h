#pragma once

// Rows of floats quantized to 8 bits in blocks, to meet block-quantized weights.

#include "backends/cpu/microkernels/functions.h"
#include "backends/cpu/microkernels/gemm/micro_kernel.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {

// Each half has a scale of its own, so that an outlier coarsens fewer neighbours.
struct ByteBlock {
  static constexpr int kSize = kByteBlock, kHalf = kSize / 2;

  int8_t codes[kSize];  // from -127 to 127
  float scales[2];
  float sum;  // of what the codes stand for; NaN unless all the floats were finite

  // Each lane has a block of its own.
  GRAPHKILN_INLINE static void quantize_lanes(const Vec (&x)[kSize], int64_t blocks,
                                              ByteBlock* to) {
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
        const Vec shifted = x[k] * inverse + kRounder;
        codes += shifted - kRounder;
        words[k / 4] = (k % 4 > 0 ? words[k / 4] : WordVec{}) | (WordVec(shifted) & 255)
                                                                    << k % 4 * 8;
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

  // Fills the last block up with zeros.
  GRAPHKILN_INLINE static void quantize(const float* row, int64_t count, ByteBlock* to) {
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

  static int64_t row_bytes(int64_t count) {
    return (count + kSize - 1) / kSize * sizeof(ByteBlock);
  }

  [[gnu::flatten]] static void round_rows(const float* x, int64_t stride, int64_t rows,
                                          int64_t count, char* to) {
    for (; rows > 0; --rows, x += stride, to += row_bytes(count))
      quantize(x, count, reinterpret_cast<ByteBlock*>(to));
  }
};

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
