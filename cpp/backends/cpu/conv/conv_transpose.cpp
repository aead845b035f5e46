// ConvTranspose as ordinary convolutions.

#include <algorithm>

#include "backends/cpu/conv/image_window.h"
#include "ops/support/builder_helpers.h"

namespace graphkiln::cpu {
namespace {

using helpers::transpose;

// Output `q * stride + phase` of a transposed convolution is the sum over j of input `q - j` times
// tap `phase + j * stride`. So each phase is an ordinary convolution. These are some phases that
// have equally many taps: zeros in place of missing ones would spread infinities and NaN.
struct Phases {
  Ints first, count;
  Shape window;
};

// With several groups, each phase takes a convolution of its own. This bounds their number.
constexpr int64_t kMostGroupedPhases = 64;

Tensor phase_weights(const Tensor& weights, int64_t groups, const Ints& strides,
                     const Phases& phases) {
  Shape grouped = weights.shape;
  grouped[0] /= groups;
  grouped.insert(grouped.begin(), groups);
  Layout from = Layout::dense(grouped).transposed({0, 2, 1});
  for (size_t i = 0; i < strides.size(); ++i) {
    // Each axis of phases goes ahead of the filters. Its taps come last, and backwards.
    const size_t axis = 2 * i + 3;
    const int64_t step = from.strides[axis];
    from.offset += (phases.first[i] + (phases.window[i] - 1) * strides[i]) * step;
    from.shape[axis] = phases.window[i];
    from.strides[axis] *= -strides[i];
    from.shape.insert(from.shape.begin() + static_cast<int64_t>(i), phases.count[i]);
    from.strides.insert(from.strides.begin() + static_cast<int64_t>(i), step);
  }
  Shape shape{count_of(phases.count) * groups * grouped[2], grouped[1]};
  shape.insert(shape.end(), phases.window.begin(), phases.window.end());
  return weights.gathered(from).reshaped(shape);
}

// Computes phases as batch, pixels, phases and filters. `end_pads` suit the longest windows.
Value* convolve_phases(Builder& b, const Match& m, const Ints& strides, const Ints& end_pads,
                       const Phases& phases, size_t axis = 0) {
  const Tensor& weights = m["w"]->constant();
  const size_t spatial = strides.size();
  const int64_t groups = b.attributes.integer("group", 1);
  if (axis < spatial) {
    const int64_t kernel = weights.shape[axis + 2];
    const int64_t stride = strides[axis];
    Values parts;
    Phases part = phases;
    for (int64_t first = 0; first < stride; first += part.count[axis]) {
      const int64_t alike = first < kernel % stride ? kernel % stride : stride - first;
      part.first[axis] = first;
      part.count[axis] = groups > 1 ? 1 : alike;
      part.window[axis] = ceil_div(kernel - first, stride);
      parts.push_back(convolve_phases(b, m, strides, end_pads, part, axis + 1));
    }
    if (parts.size() == 1) return parts[0];
    return b.op("Concat", parts, {{"axis", static_cast<int64_t>(1 + spatial + axis)}});
  }
  Ints pads;
  for (const int64_t taps : phases.window) pads.push_back(taps - 1);
  pads.insert(pads.end(), end_pads.begin(), end_pads.end());
  Value* bias = m["bias"];
  if (bias != nullptr) bias = b.op("Tile", {bias, b.ints({count_of(phases.count)})});
  Value* y =
      b.op("Conv", {m["x"], b.constant(phase_weights(weights, groups, strides, phases)), bias},
           {{"pads", pads}, {"group", groups}});
  Ints split(spatial + 1, 0);
  split.insert(split.end(), phases.count.begin(), phases.count.end());
  split.push_back(groups * weights.shape[1]);
  return b.op("Reshape", {transpose(b, y, channels_last(spatial + 2)), b.ints(split)});
}

// Moves the phases in between the pixels.
Value* interleave(Builder& b, Value* x, const Ints& strides, int64_t filters) {
  const auto spatial = static_cast<int64_t>(strides.size());
  Ints paired{0};
  for (int64_t axis = 1; axis <= spatial; ++axis)
    paired.insert(paired.end(), {axis, axis + spatial});
  paired.push_back(2 * spatial + 1);
  Ints growth{1};
  growth.insert(growth.end(), strides.begin(), strides.end());

  Value* sizes = b.op("Mul", {b.op("Shape", {x}, {{"end", spatial + 1}}), b.ints(growth)});
  Value* joined = b.op("Concat", {sizes, b.ints({filters})}, {{"axis", int64_t{0}}});
  x = b.op("Reshape", {transpose(b, x, paired), joined}, {{"allowzero", int64_t{1}}});
  return transpose(b, x, channels_first(spatial + 2));
}

Value* lower_transposed_conv(Builder& b, const Match& m) {
  const Tensor& weights = m["w"]->constant();
  const Attributes& given = b.attributes;
  // With the ranks known, the shape rule has checked the attributes.
  if (!m.has_ranks()) return nullptr;
  const size_t spatial = Builder::shape(m["x"]).size() - 2;
  if (!is_float(m["x"]) || !b.node.output()->fact.shape || spatial > 3 || weights.count() == 0 ||
      given.has("output_shape") || given.text("auto_pad", "NOTSET") != "NOTSET") {
    return nullptr;
  }
  const auto axes = slide_transposed(given, std::span(Builder::shape(m["x"])).subspan(2),
                                     std::span(Builder::shape(m["w"])).subspan(2));
  Ints strides(spatial);
  Shape window(spatial);
  Ints end_pads(spatial);
  Ints starts{0, 0};
  Ints ends{INT64_MAX, INT64_MAX};
  for (size_t i = 0; i < spatial; ++i) {
    const int64_t kernel = weights.shape[i + 2];
    const int64_t first = axes[i].pad_begin.value();
    const int64_t last = axes[i].pad_end.value();
    strides[i] = axes[i].stride;
    // A Slice would not refuse to crop more than a short input gives.
    const bool may_overcrop = !axes[i].input.is_constant() && first + last > kernel;
    if (axes[i].dilation != 1 || strides[i] > kernel || may_overcrop) return nullptr;
    window[i] = ceil_div(kernel, strides[i]);
    const int64_t surplus = window[i] * strides[i] - kernel + last;
    const int64_t added = ceil_div(std::max<int64_t>(-surplus, 0), strides[i]);
    end_pads[i] = window[i] - 1 + added;
    starts.push_back(first);
    ends.push_back(surplus + added * strides[i] == 0 ? INT64_MAX : -(surplus + added * strides[i]));
  }
  const int64_t groups = given.integer("group", 1);
  if (groups > 1 && count_of(strides) > kMostGroupedPhases) return nullptr;
  Value* phases = convolve_phases(b, m, strides, end_pads, {Ints(spatial), strides, window});
  return b.op("Slice", {interleave(b, phases, strides, groups * weights.shape[1]), b.ints(starts),
                        b.ints(ends)});
}

const Registration registered({
    .region_rules = {{"transposed-conv", {"ConvTranspose(x, $w, bias?)"}, lower_transposed_conv}},
});

}  // namespace
}  // namespace graphkiln::cpu
