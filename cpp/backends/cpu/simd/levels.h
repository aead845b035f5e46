#pragma once

#include "backends/cpu/simd/isa.h"

namespace graphkiln::cpu {

// Flipping this bit turns a signed byte into an unsigned one that is larger by as much, and back.
constexpr int kSignBit = 128;

// How a number of steps becomes an unsigned byte: it is clamped, rounded, and added to `zero`.
struct Levels {
  int32_t zero = 0;
  float low = static_cast<float>(-zero), high = static_cast<float>(255 - zero);
};

struct Range {
  float least = 0, most = 0;
};

// Routines on `count` contiguous elements. Bytes in memory are levels with `flip` xor-ed in.
struct LevelRoutines {
  // Includes zero. `most` is NaN if any element is.
  Range (*range)(const float* x, int64_t count);
  void (*quantize)(const float* x, float scale, int zero, int flip, uint8_t* y, int64_t count);
  void (*dequantize)(const uint8_t* x, float scale, int zero, int flip, float* y, int64_t count);
  // Flips each sign bit.
  void (*flip)(const uint8_t* x, uint8_t* y, int64_t count);
  // The largest at each position of `taps` rows, whose addresses lie `stride` apart.
  void (*maximum)(const uint8_t* const* rows, int64_t stride, int64_t taps, uint8_t* y,
                  int64_t count);

  template <Isa>
  static LevelRoutines built_for();
};

}  // namespace graphkiln::cpu
