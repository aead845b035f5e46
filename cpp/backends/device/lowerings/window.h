#pragma once

#include "backends/device/arrays.h"
#include "ops/nn/window.h"

namespace graphkiln::device {

inline std::span<const Dim> spatial(const Emitter& e, size_t input) {
  return std::span(e.dims(input)).subspan(2);
}

// How a window slides over an image.
struct Window {
  std::vector<WindowAxis> axes;
  Ints kernel, strides, dilations, outputs;

  explicit Window(const std::vector<Sliding<Dim>>& symbolic) {
    for (const auto& a : symbolic) {
      axes.push_back({size_or_stand_in(a.input), size_or_stand_in(a.output),
                      size_or_stand_in(a.pad_begin), size_or_stand_in(a.pad_end),
                      size_or_stand_in(a.kernel), a.stride, a.dilation});
      kernel.push_back(axes.back().kernel);
      strides.push_back(a.stride);
      dilations.push_back(a.dilation);
      outputs.push_back(axes.back().output);
    }
  }

  // A route with a call for each tap is not worth trying for more.
  static constexpr int64_t kMostTaps = 128;

  int64_t taps() const { return count_of(kernel); }
  // What sets it apart from others on the same operands, for `Emitter::fastest`.
  std::string problem(std::string_view type) const { return cat(type, kernel, strides, dilations); }
  bool is_planar() const { return axes.size() == 2; }
  bool is_dilated() const { return dilations != Ints(axes.size(), 1); }

  // The part of `x` that the windows cover, with `fill` where they reach outside it.
  Array covered(const Array& x, double fill) const {
    Ints before(2);
    Ints after(2);
    for (const WindowAxis& a : axes) {
      const int64_t reach = (a.output - 1) * a.stride + (a.kernel - 1) * a.dilation + 1;
      before.push_back(a.pad_begin);
      after.push_back(reach - a.pad_begin - a.input);
    }
    return padded(x, before, after, like(x, fill));
  }

  // A view of what `covered` gave: batch, channel, each axis of the kernel, each of the output.
  Array unfolded(const Array& x) const {
    Layout layout = x;
    for (size_t i = 0; i < axes.size(); ++i) {
      layout.shape[2 + i] = kernel[i];
      layout.strides[2 + i] *= dilations[i];
      layout.shape.push_back(outputs[i]);
      layout.strides.push_back(x.strides[2 + i] * strides[i]);
    }
    return x.with(layout);
  }
  // The part of what `covered` gave that one tap of the kernel meets.
  Array met_by(const Array& x, int64_t tap) const {
    Layout layout = x;
    for (size_t i = axes.size(); i-- > 0; tap /= kernel[i]) {
      layout.offset += tap % kernel[i] * dilations[i] * x.strides[2 + i];
      layout.shape[2 + i] = outputs[i];
      layout.strides[2 + i] *= strides[i];
    }
    return x.with(layout);
  }
  Ints kernel_axes() const { return axes_between(2, 2 + axes.size()); }
};

}  // namespace graphkiln::device
