// Convolutions. Which route is fastest varies with the device and the sizes.

#include <algorithm>

#include "backends/device/lowering.h"
#include "backends/device/lowerings/window.h"

namespace graphkiln::device {
namespace {

// The order of an image's axes that has its channels innermost.
Ints channel_last(size_t rank) {
  Ints order = axes_between(0, rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// One number for each channel of an image of this rank.
Array per_channel(const Array& numbers, size_t rank) {
  Shape shape(rank - 1, 1);
  shape[0] = numbers.count();
  return reshaped(numbers, shape);
}

struct Convolution {
  Emitter& e;
  Window window;
  int64_t groups;
  Array x, w, bias;

  Shape shape() const {
    Shape result{x.shape[0], w.shape[0]};
    result.insert(result.end(), window.outputs.begin(), window.outputs.end());
    return result;
  }
  int64_t products() const { return count_of(shape()) * w.shape[1] * window.taps(); }
  bool is_depthwise() const { return groups == x.shape[1] && groups == w.shape[0]; }

  // Calls an operator for images of two axes. `options` makes what follows the bias of the pads.
  Array by_operator(const char* name, bool takes_bias,
                    FunctionRef<std::vector<Argument>(const Ints&)> options) const {
    if (!e.can(name, x.dtype) || !window.is_planar() || x.count() == 0) return {};
    const Ints pads{window.axes[0].pad_begin, window.axes[1].pad_begin};
    const bool are_even = pads == Ints{window.axes[0].pad_end, window.axes[1].pad_end};
    std::vector<Argument> arguments{dense(are_even ? x : window.covered(x, 0)), dense(w)};
    if (takes_bias) arguments.push_back(bias ? Argument(dense(bias)) : Argument());
    for (Argument& option : options(are_even ? pads : Ints{0, 0}))
      arguments.push_back(std::move(option));
    const Array y = e.temporary(x.dtype, shape());
    e.call(name, arguments, {y}, products());
    return bias && !takes_bias ? y + per_channel(bias, x.rank()) : y;
  }

  Array by_cudnn() const {
    constexpr int64_t kNo = 0, kYes = 1;  // to benchmarks, to determinism and to TF32
    return by_operator("CudnnConvolution", false, [&](const Ints& pads) {
      return std::vector<Argument>{pads, window.strides, window.dilations, groups, kNo, kYes, kNo};
    });
  }

  Array by_depthwise_operator() const {
    if (groups != x.shape[1] || groups == 1) return {};
    return by_operator("InternalConvDepthwise2d", true, [&](const Ints& pads) {
      return std::vector<Argument>{window.kernel, window.strides, pads, window.dilations};
    });
  }

  Array by_thnn() const {
    if (groups != 1 || window.is_dilated()) return {};
    return by_operator("ThnnConv2d", true, [&](const Ints& pads) {
      return std::vector<Argument>{window.kernel, window.strides, pads};
    });
  }

  // InfiniOps' own, which on CUDA has one thread sum each output.
  Array by_native() const {
    return by_operator("Convolution", true, [&](const Ints& pads) {
      return std::vector<Argument>{window.strides, pads,       window.dilations,
                                   int64_t{0},     Ints{0, 0}, groups};
    });
  }

  // im2col, with a column for each output position.
  Array by_columns(Array (*multiply)(const Array&, const Array&) = matmul) const {
    const int64_t filters = w.shape[0] / groups;
    const int64_t depth = w.shape[1] * window.taps();
    const Array columns = reshaped(window.unfolded(window.covered(x, 0)),
                                   {x.shape[0], groups, depth, count_of(window.outputs)});
    const Array y = multiply(reshaped(w, {groups, filters, depth}), columns);
    return bias ? y + reshaped(bias, {groups, filters, 1}) : y;
  }

  // im2col, with a row for each output position, so that the result is channel-last. A pointwise
  // convolution copies nothing.
  Array by_rows() const {
    if (groups != 1) return {};
    const size_t axes = window.axes.size();
    const int64_t depth = w.shape[1] * window.taps();
    Ints order = channel_last(2 + 2 * axes);
    std::rotate(order.begin() + 1, order.begin() + 1 + std::ssize(window.axes), order.end() - 1);
    const Array rows = reshaped(transposed(window.unfolded(window.covered(x, 0)), order),
                                {x.shape[0] * count_of(window.outputs), depth});
    const Array filters = reshaped(transposed(w, channel_last(w.rank())), {w.shape[0], depth});
    const Array y = dense(addmm(rows, transposed(filters, {1, 0}), bias));
    return y.with(Layout::dense(shape(), channel_last(x.rank())));
  }

  // Each tap scales a shifted image, with the channels innermost so that short rows do not matter.
  Array by_taps() const {
    if (!is_depthwise() || window.taps() > Window::kMostTaps) return {};
    const Ints order = channel_last(x.rank());
    const Array image = window.covered(dense(x, order), 0);
    const Array taps = dense(reshaped(w, {groups, window.taps()}), {1, 0});
    const auto weights = [&](int64_t tap) { return per_channel(slice(taps, 1, tap, 1), x.rank()); };
    const Array first = window.met_by(image, 0);
    const Array y =
        bias ? multiply_add(first, weights(0), per_channel(bias, x.rank())) : first * weights(0);
    for (int64_t tap = 1; tap < window.taps(); ++tap)
      accumulate(y, window.met_by(image, tap), weights(tap));
    return y;
  }
};

void convolution(Emitter& e) {
  const Convolution c{.e = e,
                      .window = Window(slide(e.attributes, spatial(e, 0), spatial(e, 1))),
                      .groups = e.attributes.integer("group", 1),
                      .x = e.in(0),
                      .w = e.in(1),
                      .bias = e.has(2) ? e.in(2) : Array{}};
  // The next layer gains from a channel-last result, which timing this one would not show.
  const auto pointwise = [&] { return c.window.taps() == 1 ? c.by_rows() : Array{}; };
  e.give(e.fastest(
      c.window.problem("convolution"), {c.x, c.w},
      {pointwise, [&] { return c.by_depthwise_operator(); }, [&] { return c.by_cudnn(); },
       [&] { return c.by_thnn(); }, [&] { return c.by_columns(); }, [&] { return c.by_taps(); },
       [&] { return c.window.taps() > 1 ? c.by_rows() : Array{}; }, [&] { return c.by_native(); }},
      e.rehearsing() ? 0 : c.products()));
}

void integer_convolution(Emitter& e) {
  const Window window(slide(e.attributes, spatial(e, 0), spatial(e, 1)));
  const auto centred = [&](size_t input) {
    const Array x = cast(e.in(input), DType::Float32);
    return e.has(input + 2) ? x - per_channel(cast(e.in(input + 2), x.dtype), x.rank() + 1) : x;
  };
  const Convolution c{e, window, e.attributes.integer("group", 1), centred(0), centred(1)};
  e.give(c.by_columns(exact_matmul));
}

// Adds the terms of a transposed convolution, whose axes are those of `Window::unfolded`, to their
// places. Taps that are less than a stride apart never meet, so one call takes them all.
void add_taps(const Array& terms, const Array& places, const Window& window, size_t axis = 0) {
  if (axis == window.axes.size()) return map_into(places, "Add", {places, terms});
  const int64_t step = std::max<int64_t>(window.strides[axis] / window.dilations[axis], 1);
  const int64_t taps = terms.emitter->rehearsing() ? 1 : window.kernel[axis];
  for (int64_t tap = 0; tap < taps; tap += step) {
    const int64_t count = std::min(step, taps - tap);
    add_taps(slice(terms, 2 + axis, tap, count), slice(places, 2 + axis, tap, count), window,
             axis + 1);
  }
}

// A product and then col2im, which is the transpose of a convolution from the result to `x`.
void transposed_convolution(Emitter& e) {
  const int64_t groups = e.attributes.integer("group", 1);
  auto axes = slide_transposed(e.attributes, spatial(e, 0), spatial(e, 1));
  for (auto& axis : axes) std::swap(axis.input, axis.output);
  const Window window(axes);
  const Array x = e.in(0);
  const Array w = e.in(1);
  const int64_t channels = w.shape[0] / groups;
  const Array filters = reshaped(w, {groups, channels, w.shape[1] * window.taps()});
  const Array terms = matmul(transposed(filters, {0, 2, 1}),
                             reshaped(x, {x.shape[0], groups, channels, count_of(window.outputs)}));

  // The result, and what the taps reach beyond it.
  Shape shape{x.shape[0], groups * w.shape[1]};
  for (const WindowAxis& a : window.axes) {
    const int64_t reach =
        checked_multiply(a.output - 1, a.stride) + (a.kernel - 1) * a.dilation + 1;
    shape.push_back(std::max(reach, a.pad_begin + a.input) - std::min<int64_t>(a.pad_begin, 0));
  }
  Array y = e.temporary(x.dtype, shape);
  copy(e.has(2) ? per_channel(e.in(2), x.rank()) : like(x, 0), y);
  Array reached = y;
  for (size_t i = 0; i < axes.size(); ++i) {
    const WindowAxis& a = window.axes[i];
    const int64_t ahead = std::max<int64_t>(-a.pad_begin, 0);
    reached = slice(reached, 2 + i, ahead, shape[2 + i] - ahead);
    y = slice(y, 2 + i, a.pad_begin + ahead, a.input);
  }
  const Array places = window.unfolded(reached);
  add_taps(reshaped(terms, places.shape), places, window);
  e.give(y);
}

const Lowerings registered{
    {"Conv", convolution},
    {"ConvInteger", integer_convolution},
    {"ConvTranspose", transposed_convolution, true},
};

}  // namespace
}  // namespace graphkiln::device
