// Resize, without leaving the channel-last layout.

#include "backends/cpu/conv/image_window.h"
#include "ops/support/builder_helpers.h"

namespace graphkiln::cpu {
namespace {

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
});

}  // namespace
}  // namespace graphkiln::cpu
