#pragma once

#include "backends/cpu/microkernels/isa.h"
#include "backends/cpu/microkernels/post_ops.h"

namespace graphkiln::cpu {

// One square of a channel-last image, of which only some rows and columns may exist.
struct Patch {
  int64_t origin;                 // the pixel at its corner, which may lie in the padding
  int64_t row_step, column_step;  // in pixels
  int64_t channels;
  int64_t top, bottom, left, right;  // the part that is inside the image

  [[gnu::always_inline]] int64_t pixel(int64_t y, int64_t x) const {
    return origin + y * row_step + x * column_step;
  }
};

// The transforms of Winograd's F(m x m, 3 x 3). A transformed patch is (m + 2)^2 rows of channels,
// `stride` apart and padded to whole vectors.
struct WinogradTransforms {
  void (*input)(const float* image, const Patch&, float* to, int64_t stride);
  void (*output)(const float* from, int64_t stride, const Patch&, const PostOps&, float* image);
  // From the transformed weights back to nine rows of `count`, one per tap.
  void (*recover)(const float* from, int64_t stride, float* to, int64_t count);
};

struct WinogradRoutines {
  WinogradTransforms by_two, by_four;
  // Per pixel, the sum over its channels of their squares times their gains.
  void (*energies)(const float* image, const float* gains, int64_t channels, int64_t pixels,
                   float* to);
  void (*add_squares)(const float* x, float* sums, int64_t count);
};

}  // namespace graphkiln::cpu
