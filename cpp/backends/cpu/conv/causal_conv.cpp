// CausalConvWithState as a depthwise convolution. Channels go last, as the products on both sides
// of it have them.

#include "backends/cpu/registry.h"
#include "ops/support/builder_helpers.h"

namespace graphkiln::cpu {
namespace {

using namespace helpers;

Value* lower(Builder& b, const Match& m) {
  const Tensor& weights = m["w"]->constant();
  if (!is_float(m["x"]) || !m.has_ranks() || weights.count() == 0) return nullptr;
  const int64_t dilation = b.attributes.integer("dilation", 1);
  const int64_t history = checked_multiply(weights.shape[2] - 1, dilation);
  const auto swapped = [&](Value* x) { return transpose(b, x, {0, 2, 1}); };
  Value* x = swapped(m["x"]);
  Value* joined =
      swapped(m["past"] != nullptr ? concat(b, {swapped(m["past"]), x}, 1)
                                   : b.op("Pad", {x, b.ints({0, history, 0, 0, 0, 0})}));
  // Conv fails where it would give no output, so padding makes for one more than there are tokens.
  Value* y =
      b.op("Conv", {joined, m["w"], m["bias"]},
           {{"group", weights.shape[0]}, {"dilations", Ints{dilation}}, {"pads", Ints{1, 0}}});
  if (b.attributes.text("activation", "none") != "none") y = b.op("Swish", {y});
  y = slice(b, y, 2, 1, INT64_MAX);
  b.replace({y, slice(b, joined, 2, length(b, m["x"], 2), INT64_MAX)});
  return y;
}

const Registration registered({
    .node_rules = {{"causal-conv", {"CausalConvWithState*(x, $w, bias?, past?)"}, lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
