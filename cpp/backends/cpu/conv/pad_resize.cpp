// Pad and Resize, without leaving the channel-last layout.

#include <algorithm>

#include "backends/cpu/conv/image_window.h"
#include "ops/support/builder_helpers.h"
#include "ops/vision/resampling.h"

namespace graphkiln::cpu {
namespace {

bool bind_pad(Binder& binder) {
  const View x = binder.input(0);
  const Ints order = x.order();
  const auto is_known = [&](size_t input) {
    return !binder.has(input) || binder.in(input).constant;
  };
  if (!is_plain(x.dtype) || x.is_dense() || !is_known(1) || !is_known(2) || !is_known(3))
    return false;
  const auto constant = [&](size_t input) {
    return binder.has(input) ? binder.in(input).constant : Tensor{};
  };
  const Ints leading = leading_pads(constant(1), constant(3), x.rank());
  Ints before(order.size());
  std::ranges::transform(order, before.begin(), [&](int64_t axis) { return leading[axis]; });
  const View y = binder.output(0, order);
  binder.emit({.kernel = "pad",
               .reads = {binder.dense_input(0, order)},
               .writes = {y},
               .run = [=, &attributes = binder.attributes(), fill = constant(2),
                       from = x.transposed(order).shape,
                       to = y.transposed(order).shape](const Frame& frame) {
                 pad(attributes, {x.dtype, from, frame.operands[0], nullptr}, before, fill,
                     {x.dtype, to, frame.operands[1], nullptr});
               }});
  return true;
}

// The portable kernel moves whole pixels at a time once the channels are its last axis.
Value* lower_resize(Builder& b, const Match& m) {
  const Dims shape = m["x"]->fact.shape.value_or(Dims{});
  const bool few_channels = shape.size() < 3 || (shape[1].is_constant() && shape[1].value() < 8);
  if (!is_float(m["x"]) || few_channels || b.attributes.has("axes")) return nullptr;
  const Ints order = channels_last(shape.size());
  Attributes attributes = b.attributes;
  attributes.set("axes", channels_first(shape.size()));
  Values inputs = b.node.inputs;
  inputs[0] = helpers::transpose(b, m["x"], order);
  return helpers::transpose(b, b.op("Resize", inputs, attributes), channels_first(shape.size()));
}

const Registration registered({
    .region_rules = {{"resize", {"Resize(x, roi?, scales?, sizes?)"}, lower_resize}},
    .kernels = {{"Pad", bind_pad}},
});

}  // namespace
}  // namespace graphkiln::cpu
