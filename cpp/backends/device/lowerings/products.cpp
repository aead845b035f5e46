// Matrix products, convolutions and pools.

#include <algorithm>
#include <cmath>

#include "backends/device/lowering.h"
#include "base/tensor/convert.h"
#include "ops/nn/sweep.h"

namespace graphkiln::device {
namespace {

void matrix_product(Emitter& e) {
  const bool is_row = e.dims(0).size() == 1;
  const bool is_column = e.dims(1).size() == 1;
  const Array a = e.in(0);
  const Array b = e.in(1);
  e.give(matmul(is_row ? reshaped(a, {1, a.count()}) : a,
                is_column ? reshaped(b, {b.count(), 1}) : b));
}

std::span<const Dim> spatial(const Emitter& e, size_t input) {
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
  Ints kernel_axes() const { return axes_between(2, 2 + axes.size()); }
};

Array convolve_by_product(const Array& x, const Array& w, const Window& window, int64_t groups) {
  Emitter& e = *x.emitter;
  const int64_t filters = w.shape[0] / groups;
  const int64_t taps = w.shape[1] * count_of(window.kernel);
  const int64_t positions = count_of(window.outputs);
  const Array columns =
      reshaped(window.unfolded(window.covered(x, 0)), {x.shape[0], groups, taps, positions});
  const Array y = matmul(reshaped(w, {groups, filters, taps}), columns);
  return e.has(2) ? y + reshaped(e.in(2), {groups, filters, 1}) : y;
}

void convolution(Emitter& e) {
  const Window window(slide(e.attributes, spatial(e, 0), spatial(e, 1)));
  const int64_t groups = e.attributes.integer("group", 1);
  Array x = e.in(0);
  const bool general = e.can("Convolution", x.dtype);
  const bool simple = e.can("ThnnConv2d", x.dtype) && groups == 1 && !window.is_dilated();
  if (!window.is_planar() || !(general || simple) || x.count() == 0) {
    return e.give(convolve_by_product(x, e.in(1), window, groups));
  }
  Ints pads{window.axes[0].pad_begin, window.axes[1].pad_begin};
  if (pads != Ints{window.axes[0].pad_end, window.axes[1].pad_end}) {
    x = window.covered(x, 0);
    pads = {0, 0};
  }
  std::vector<Argument> arguments{dense(x), dense(e.in(1)), {}};
  if (e.has(2)) arguments[2] = dense(e.in(2));
  if (general) {
    arguments.insert(arguments.end(),
                     {window.strides, pads, window.dilations, int64_t{0}, Ints{0, 0}, groups});
  } else {
    arguments.insert(arguments.end(), {window.kernel, window.strides, pads});
  }
  const Array y = e.temporary(x.dtype, e.output_shape());
  e.call(general ? "Convolution" : "ThnnConv2d", std::move(arguments), {y});
  e.give(y);
}

// A plain convolution of the input with zeros between its elements, by the mirrored weights.
void transposed_convolution(Emitter& e) {
  const int64_t groups = e.attributes.integer("group", 1);
  auto axes = slide_transposed(e.attributes, spatial(e, 0), spatial(e, 1));
  const Array x = e.in(0);
  Shape shape = x.shape;
  Ints steps(x.rank(), 1);
  for (size_t i = 0; i < axes.size(); ++i) {
    auto& a = axes[i];
    steps[2 + i] = std::exchange(a.stride, 1);
    a.input = shape[2 + i] =
        std::max<int64_t>(checked_multiply(x.shape[2 + i] - 1, steps[2 + i]) + 1, 0);
    a.pad_begin = (a.kernel - 1) * a.dilation - a.pad_begin;
  }
  const Array spread = e.temporary(x.dtype, shape);
  Layout places{x.shape, spread.strides};
  std::ranges::transform(places.strides, steps, places.strides.begin(), std::multiplies{});
  copy(like(x, 0), spread);
  copy(x, spread.with(places));

  const Window window(axes);
  const Array w = e.in(1);
  const int64_t channels = w.shape[0] / groups;
  const int64_t taps = count_of(window.kernel);
  const Array mirrored = reversed(reshaped(w, {groups, channels, w.shape[1], taps}), 3);
  const Array filters = reshaped(mirrored.with(mirrored.transposed({0, 2, 1, 3})),
                                 {groups * w.shape[1], channels, taps});
  e.give(convolve_by_product(spread, filters, window, groups));
}

Window pool_window(const Emitter& e) {
  return Window(
      slide(e.attributes, spatial(e, 0), to_dims(e.attributes.get<Ints>("kernel_shape"))));
}

void max_pool(Emitter& e) {
  if (e.node.outputs.size() > 1) unsupported("a device does not give MaxPool's indices");
  // Integers are pooled as floats.
  if (const DType dtype = e.fact(0).dtype; is(dtype, Integers) && bits_of(dtype) > 16) {
    unsupported("a device pools only floats, and integers of up to 16 bits");
  }
  const Window window = pool_window(e);
  const Array input = e.in(0);
  const Array x =
      window.covered(is(input.dtype, Floats) ? input : cast(input, DType::Float32), -INFINITY);
  const auto by_windows = [&] { return reduce("Amax", window.unfolded(x), window.kernel_axes()); };
  const auto directly = [&] {
    Array y = e.temporary(x.dtype, e.output_shape());
    e.call("MaxPool2dWithIndices",
           {dense(x), window.kernel, window.strides, Ints{0, 0}, window.dilations, int64_t{0}},
           {y, e.temporary(DType::Int64, y.shape)});
    return y;
  };
  e.give(window.is_planar() ? e.either({directly, by_windows}) : by_windows());
}

void average_pool(Emitter& e) {
  const Window window = pool_window(e);
  const Array x = window.covered(e.in(0), 0);
  const Array sums = sum(window.unfolded(x), window.kernel_axes());
  if (e.rehearsing()) return e.give(sums * sums);
  std::vector<double> shares = window_sizes(window.axes, e.attributes.flag("count_include_pad"));
  for (double& share : shares) share = 1 / std::max(share, 1.0);
  e.give(sums * e.constant(converted(Tensor::of(shares), x.dtype).reshaped(window.outputs)));
}

const Lowerings registered{
    {"MatMul", matrix_product},
    {"Conv", convolution},
    {"ConvTranspose", transposed_convolution},
    {"MaxPool", max_pool},
    {"AveragePool", average_pool, true},
};

}  // namespace
}  // namespace graphkiln::device
