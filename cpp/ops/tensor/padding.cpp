// Operators that add borders, or cut them off.

#include "base/system/cancellation.h"
#include "ops/core/call.h"
#include "ops/support/axis_indices.h"
#include "ops/support/choice.h"
#include "ops/support/indexing.h"
#include "ops/support/operands.h"
#include "ops/vision/resampling.h"

namespace graphkiln {
namespace {

enum class Mode : uint8_t { Constant, Reflect, Edge, Wrap };

Mode mode_of(const Attributes& attributes) {
  return choice<Mode>(attributes, "mode", {"constant", "reflect", "edge", "wrap"});
}

// Where each of `length` outputs comes from. Negative pads crop before the others extend.
AxisIndices sources(int64_t size, int64_t before, int64_t length, Mode mode) {
  const int64_t first = std::max<int64_t>(-before, 0);
  const int64_t kept = std::min(size, length - before) - first;
  require(kept > 0 || mode == Mode::Constant, "it cannot repeat the elements of an empty axis");
  const auto source = [&](int64_t i) {
    switch (mode) {
      case Mode::Reflect: return first + reflected(i, kept);
      case Mode::Edge: return i < 0 ? first : first + kept - 1;
      case Mode::Wrap: return first + wrapped(i, kept);
      default: return kOutside;
    }
  };
  AxisIndices picks;
  const int64_t lead = kept > 0 ? before + first : length;
  cancellable_for(lead, [&](int64_t i) { picks.append(source(i - lead)); });
  picks.append(first, kept);
  const int64_t after = std::max<int64_t>(kept, 0);
  cancellable_for(length - lead - after, [&](int64_t i) { picks.append(source(after + i)); });
  return picks;
}

void infer_pad(Inference& rule) {
  rule.expect_same_types(0, 2);
  mode_of(rule.attributes);
  Dims shape = rule.shape(0);
  rule.set_shape(unknown_dims(shape.size()));
  const Ints axes =
      rule.has(3) ? normalized_axes(rule.ints(3), shape.size()) : first_integers(std::ssize(shape));
  const Dims pads = rule.elements(1);
  require(pads.size() == 2 * axes.size(), "it needs ", 2 * axes.size(), " pads, but has ", pads);
  // The kernel's operands may all be transposed alike, which must not reorder these.
  for (const size_t list : {1, 3}) {
    if (!rule.has(list) || !rule.in(list).shape) continue;
    const auto is_long = [](const Dim& size) { return differ(size, 1); };
    require(std::ranges::count_if(rule.shape(list), is_long) <= 1, "its input ", list,
            " has shape ", rule.shape(list), ", but must be a vector");
  }
  constexpr int64_t kMost = int64_t{1} << 60;
  for (const Dim& pad : pads) {
    require(!pad.is_constant() || (pad.value() > -kMost && pad.value() < kMost), "its pads ", pads,
            " are out of range");
  }
  for (size_t i = 0; i < axes.size(); ++i)
    shape[axes[i]] = shape[axes[i]] + pads[i] + pads[axes.size() + i];
  rule.set_shape(std::move(shape));
}

// Pads `x` to the shape of `y`. An absent or empty `fill` is zero.
void pad(const Attributes& attributes, const Tensor& x, const Ints& before, const Tensor& fill,
         const Tensor& y) {
  const bool filled = fill && fill.count() > 0;
  require(!filled || fill.count() == 1, "its constant value must be one element");
  std::vector<AxisIndices> picks(x.rank());
  for (size_t axis = 0; axis < x.rank(); ++axis)
    picks[axis] = sources(x.shape[axis], before[axis], y.shape[axis], mode_of(attributes));
  take_per_axis(x, picks, filled ? fill : Tensor::zeros(x.dtype, {}), y);
}

void pad_as_listed(Call& call) {
  const Tensor& x = call.in(0);
  const Ints axes = call.has(3) ? normalized_axes(call.in(3).to_ints(), x.rank())
                                : first_integers(std::ssize(x.shape));
  const Ints amounts = call.in(1).to_ints();
  Ints before(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) before[call.place_of(axes[i])] = amounts[i];
  pad(call.attributes, x, before, call.has(2) ? call.in(2) : Tensor{}, call.out());
}

void infer_center_crop_pad(Inference& rule) {
  Dims shape = rule.shape(0);
  rule.set_shape(unknown_dims(shape.size()));
  const Ints axes = listed_axes(rule.attributes, shape.size());
  const Dims sizes = rule.elements(1);
  require(sizes.size() == axes.size(), "it needs ", axes.size(), " sizes, but has ", sizes);
  for (size_t i = 0; i < axes.size(); ++i) shape[axes[i]] = sizes[i];
  rule.set_shape(std::move(shape));
}

void center_crop_pad(Call& call) {
  const Tensor& x = call.in(0);
  Ints before(x.rank());
  for (size_t axis = 0; axis < x.rank(); ++axis)
    before[axis] = (call.out().shape[axis] - x.shape[axis]) / 2;
  pad({}, x, before, {}, call.out());
}

const Operators registered{
    {.name = "Pad",
     .inputs = {2, 4},
     .flags = KeepsLayout,
     .infer = infer_pad,
     .kernel = pad_as_listed},
    {.name = "CenterCropPad",
     .inputs = {2},
     .infer = infer_center_crop_pad,
     .kernel = center_crop_pad},
};

}  // namespace

Ints pad_sources(const Attributes& attributes, int64_t size, int64_t before, int64_t length) {
  return sources(size, before, length, mode_of(attributes)).indices();
}

}  // namespace graphkiln
