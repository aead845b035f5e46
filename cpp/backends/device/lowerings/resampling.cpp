// Operators that pad, resize, repeat or regroup an image.

#include "ops/vision/resampling.h"

#include "backends/device/lowering.h"
#include "base/tensor/convert.h"
#include "ops/support/operands.h"

namespace graphkiln::device {
namespace {

void pad(Emitter& e) {
  Array x = e.in(0);
  const bool filled = e.has(2) && count_of(e.shape(2)) > 0;
  const Array fill = filled ? reshaped(e.in(2), {}) : e.constant(Tensor::zeros(x.dtype, {}));
  if (e.rehearsing()) return e.give(x);

  const Shape shape = e.output_shape();
  const Ints pads = e.setting(1)->to_ints();
  const Ints axes =
      e.has(3) ? normalized_axes(e.setting(3)->to_ints(), x.rank()) : axes_between(0, x.rank());
  Ints before(x.rank());
  Ints after(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = pads[i];
    after[axes[i]] = pads[axes.size() + i];
  }
  if (e.attributes.text("mode", "constant") == "constant") {
    return e.give(padded(x, before, after, fill));
  }
  for (const int64_t axis : axes) {
    if (before[axis] == 0 && after[axis] == 0) continue;
    x = take(x, axis, pad_sources(e.attributes, x.shape[axis], before[axis], shape[axis]));
  }
  e.give(x);
}

Array resampled(const Array& x, const AxisTaps& taps) {
  if (taps.weights.empty()) return take(x, taps.axis, taps.sources[0]);
  Shape along(x.rank() - taps.axis, 1);
  along[0] = std::ssize(taps.sources[0]);
  Array total;
  for (size_t k = 0; k < taps.sources.size(); ++k) {
    const Tensor weights = converted(Tensor::of(taps.weights[k]), x.dtype).reshaped(along);
    const Array term = take(x, taps.axis, taps.sources[k]) * x.emitter->constant(weights);
    total = k == 0 ? term : total + term;
  }
  return total;
}

void resize(Emitter& e) {
  const bool blends = e.attributes.text("mode", "nearest") != "nearest";
  if (e.attributes.text("coordinate_transformation_mode", "") == "tf_crop_and_resize") {
    unsupported("a device does not crop in Resize");
  }
  if (blends && !is(e.fact(0).dtype, Floats)) unsupported("a device interpolates only floats");
  Array x = e.in(0);
  if (e.rehearsing()) return e.give(blends ? x * x + x : x);

  std::vector<Tensor> inputs(4);
  inputs[0] = {x.dtype, x.shape};
  for (const size_t input : {2, 3}) {
    if (e.has(input) && count_of(e.shape(input)) > 0) inputs[input] = *e.setting(input);
  }
  for (const AxisTaps& taps : resize_taps({e.node, inputs, {{x.dtype, e.output_shape()}}})) {
    x = resampled(x, taps);
  }
  e.give(x);
}

void tile(Emitter& e) {
  const Array x = e.in(0);
  if (e.rehearsing()) return e.give(x);
  const Shape shape = e.output_shape();
  Layout repeated;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    repeated.shape.insert(repeated.shape.end(), {shape[axis] / x.shape[axis], x.shape[axis]});
    repeated.strides.insert(repeated.strides.end(), {0, x.strides[axis]});
  }
  e.give(x.with(repeated));
}

template <bool ToSpace>
void regroup(Emitter& e) {
  const Array x = e.in(0);
  if (e.rehearsing()) return e.give(x);
  const int64_t block = e.attributes.get<int64_t>("blocksize");
  const Shape deep = ToSpace ? x.shape : e.output_shape();
  // The axes of the spatial side, and the order in which the deep side has them.
  const Shape space{deep[0], deep[1] / (block * block), deep[2], block, deep[3], block};
  const Ints order =
      e.attributes.text("mode", "DCR") == "CRD" ? Ints{0, 1, 3, 5, 2, 4} : Ints{0, 3, 5, 1, 2, 4};
  e.give(dense(x).with(ToSpace ? Layout::dense(space, order)
                               : Layout::dense(space).transposed(order)));
}

const Lowerings registered{
    {"Pad", pad},
    {"Resize", resize, true},
    {"Tile", tile},
    {"DepthToSpace", regroup<true>},
    {"SpaceToDepth", regroup<false>},
};

}  // namespace
}  // namespace graphkiln::device
