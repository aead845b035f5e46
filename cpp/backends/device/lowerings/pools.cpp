// Pools.

#include <algorithm>
#include <cmath>

#include "backends/device/lowering.h"
#include "backends/device/lowerings/window.h"
#include "base/tensor/convert.h"
#include "ops/nn/sweep.h"

namespace graphkiln::device {
namespace {

Window pool_window(const Emitter& e) { return Window(slide_pool(e.attributes, spatial(e, 0))); }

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
  const auto by_taps = [&] {
    if (window.taps() > Window::kMostTaps) return Array{};
    Array y = window.met_by(x, 0);
    for (int64_t tap = 1; tap < window.taps(); ++tap)
      y = map("Maximum", {y, window.met_by(x, tap)});
    return y;
  };
  const auto directly = [&] {
    if (!window.is_planar()) return Array{};
    Array y = e.temporary(x.dtype, e.output_shape());
    e.call("MaxPool2dWithIndices",
           {dense(x), window.kernel, window.strides, Ints{0, 0}, window.dilations, int64_t{0}},
           {y, e.temporary(DType::Int64, y.shape)});
    return y;
  };
  e.give(e.fastest(window.problem("max pool"), {x}, {directly, by_windows, by_taps}));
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
    {"MaxPool", max_pool},
    {"AveragePool", average_pool, true},
};

}  // namespace
}  // namespace graphkiln::device
