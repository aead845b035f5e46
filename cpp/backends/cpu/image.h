#pragma once

#include <algorithm>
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
  int64_t output_pixels() const { return axes[0].output * axes[1].output * axes[2].output; }
  Shape output_shape(int64_t output_channels) const;
};

// With fewer channels, a tap is too short a piece of a row, and is joined with its neighbours.
constexpr int64_t kFewChannels = 16;

inline bool is_depthwise(const Shape& weights, int64_t groups) {
  return groups > 1 && weights[0] == groups && weights[1] == 1;
}

// Where an output position's `tap` falls along an axis; it may be in the padding.
inline int64_t position(const WindowAxis& axis, int64_t output, int64_t tap) {
  return output * axis.stride + tap * axis.dilation - axis.pad_begin;
}
inline bool is_inside(const WindowAxis& axis, int64_t position) {
  return position >= 0 && position < axis.input;
}

// Copies the first input between copies of `zero` along its last axis, so that no window is cut
// short there. `slack` elements after the copy may be read.
View pad_width(Binder& binder, WindowAxis& width, const View& zero, int64_t slack = 0);

// Fills in the address that each tap of `count` output pixels reads: a pixel of `x`, or `zeros`.
template <class T>
void locate_taps(const ImageWindow& window, const T* x, const T* zeros, int64_t first,
                 int64_t count, const T** table) {
  const auto [depth, height, width] = window.axes;
  const int64_t step = width.stride * window.channels;
  for (int64_t done = 0; done < count;) {
    const int64_t line = (first + done) / width.output;
    const int64_t column = (first + done) % width.output;
    const int64_t length = std::min(count - done, width.output - column);
    const int64_t plane = line / height.output;
    const T** entries = table + done;
    for (int64_t d = 0; d < depth.kernel; ++d) {
      const int64_t z = position(depth, plane % depth.output, d);
      for (int64_t h = 0; h < height.kernel; ++h) {
        const int64_t y = position(height, line % height.output, h);
        const int64_t start =
            ((plane / depth.output * depth.input + z) * height.input + y) * width.input;
        const uint64_t limit = is_inside(depth, z) && is_inside(height, y) ? width.input : 0;
        for (int64_t w = 0; w < width.kernel; ++w, entries += count) {
          int64_t at = position(width, column, w);
          int64_t offset = (start + at) * window.channels;
          for (int64_t i = 0; i < length; ++i, at += width.stride, offset += step) {
            entries[i] = static_cast<uint64_t>(at) < limit ? x + offset : zeros;
          }
        }
      }
    }
    done += length;
  }
}

}  // namespace graphkiln::cpu
