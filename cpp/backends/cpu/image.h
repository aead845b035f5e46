#pragma once

#include <array>

#include "ops/window.h"
#include "runtime/binder.h"

namespace graphkiln::cpu {

// A window sliding over channel-last images of one to three axes, padded to three.
struct ImageWindow {
  ImageWindow(const Attributes& attributes, const Shape& input, std::span<const int64_t> kernel);

  int64_t batch, channels;
  size_t rank;                     // of the input
  std::array<WindowAxis, 3> axes;  // depth, height, width

  int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  int64_t input_pixels() const { return axes[0].input * axes[1].input * axes[2].input; }
  int64_t output_pixels() const { return axes[0].output * axes[1].output * axes[2].output; }
  Shape output_shape(int64_t output_channels) const;
};

// Where an output position's `tap` falls along an axis; it may be in the padding.
inline int64_t position(const WindowAxis& axis, int64_t output, int64_t tap) {
  return output * axis.stride + tap * axis.dilation - axis.pad_begin;
}
inline bool is_inside(const WindowAxis& axis, int64_t position) {
  return position >= 0 && position < axis.input;
}

}  // namespace graphkiln::cpu
