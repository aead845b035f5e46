#pragma once

#include "backends/cpu/microkernels/isa.h"
#include "backends/cpu/microkernels/post_ops.h"

namespace graphkiln::cpu {

// Channel-last output pixels in a line, which all read their input at the same offsets.
struct Windows {
  struct Tap {
    int64_t input, weight;  // offsets
  };

  const void* x;
  int64_t x_step;  // from one output pixel's window to the next
  const Tap* taps;
  int64_t tap_count;
  const float* weights;  // one per tap and channel, for a convolution
  // For small groups, whose size is a power of two: channel c also reads channels c ^ 1, c ^ 2 and
  // so on, each time with the next set of weights.
  int64_t group_size, weights_per_set;
  float divisor;  // for `average`
  void* y;
  float* sums;  // for a convolution of bytes: room for `y` in floats, and a vector more
  int64_t pixels, channels;
  PostOps post_ops;
  // For `slide`, whose taps each start a whole row of the window: the input pixels from a tap on
  // that are not padding.
  int64_t first_inside, last_inside;
};

struct WindowRoutines {
  using Apply = void (*)(const Windows&);
  Apply average, maximum, maximum_of_bytes;
  struct Convolution {
    Apply any;
    // The same with each input read once for all the windows of a row. Null for unusual sizes.
    Apply (*slide)(int64_t width, int64_t stride);
  };
  Convolution floats, bytes, groups;
};

}  // namespace graphkiln::cpu
