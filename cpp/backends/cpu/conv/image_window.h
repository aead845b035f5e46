#pragma once

#include <array>

#include "backends/cpu/gemm/gemm.h"
#include "ops/nn/window.h"

namespace graphkiln::cpu {

// The axis order of images: batch, the spatial axes, channels.
Ints channels_last(size_t rank);
// The permutation that undoes it.
Ints channels_first(size_t rank);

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
// Whether a convolution's taps along its last axis are neighbours in memory.
bool can_join_taps(const Attributes& conv);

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

// Fills in the address that each tap of `count` output pixels reads: a pixel of `x`, whose elements
// have `size` bytes, or `padding`.
void locate_taps(const ImageWindow& window, const void* x, int64_t size, const void* padding,
                 int64_t first, int64_t count, const void** table);

// The first input as the rows of a product, in one piece per tap or per line of joined taps. It is
// padded with `zero`, or with `late_zero` if only a run knows that. The kernel may read `slack`
// elements beyond a piece.
GemmRows image_rows(Binder& binder, ImageWindow window, int64_t groups, bool joins_taps,
                    const Tensor& zero, const View& late_zero = {}, int64_t slack = 0);
// The same with each pixel rounded for `kernel`, group by group, so that no scale spans two pixels.
GemmRows rounded_image_rows(Binder& binder, ImageWindow window, int64_t groups,
                            const MicroKernel& kernel);

}  // namespace graphkiln::cpu
