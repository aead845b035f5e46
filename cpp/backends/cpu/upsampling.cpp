// Enlarging images without leaving the channel-last layout.

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "base/copy.h"
#include "ops/builder.h"
#include "ops/spelling.h"

namespace graphkiln::cpu {
namespace {

using spelling::transpose;

Ints inverse(const Ints& permutation) {
  Ints result(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) result[permutation[i]] = i;
  return result;
}

// The portable kernel moves whole pixels at a time once the channels are its last axis.
Value* lower_resize(Builder& b, const Match& m) {
  const Dims& shape = Builder::shape(m["x"]);
  const bool few_channels = shape.size() < 3 || (shape[1].is_constant() && shape[1].value() < 8);
  if (!is_float(m["x"]) || few_channels || b.attributes.has("axes")) return nullptr;
  const Ints order = channels_last(shape.size());
  Attributes attributes = b.attributes;
  attributes.set("axes", inverse(order));
  Values inputs = b.node.inputs;
  inputs[0] = transpose(b, m["x"], order);
  return transpose(b, b.op("Resize", inputs, attributes), inverse(order));
}

// Output `q * stride + phase` of a transposed convolution is the sum over j of input `q - j` times
// tap `phase + j * stride`. So each phase is an ordinary convolution; these are all their weights.
Tensor phase_weights(const Tensor& weights, const Ints& strides, const Shape& window) {
  const int64_t filters = weights.shape[1];
  Shape shape{count_of(strides) * filters, weights.shape[0]};
  shape.insert(shape.end(), window.begin(), window.end());
  Tensor result = Tensor::zeros(weights.dtype, shape);
  Ints phase(strides.size());
  int64_t first_filter = 0;
  do {
    Layout from = weights.layout().transposed({1, 0});
    Layout to = result.layout();
    to.offset = std::exchange(first_filter, first_filter + filters) * to.strides[0];
    for (size_t i = 0; i < strides.size(); ++i) {
      const size_t axis = i + 2;
      from.offset += phase[i] * from.strides[axis];
      from.strides[axis] *= strides[i];
      from.shape[axis] = ceil_div(from.shape[axis] - phase[i], strides[i]);
      to.offset += (window[i] - 1) * to.strides[axis];
      to.strides[axis] *= -1;
    }
    to.shape = from.shape;
    StridedCopy(weights.dtype, from, to)(weights.data, result.data);
  } while (graphkiln::advance(phase, strides));
  return result;
}

// Moves the phases out of the channels and in between the pixels.
Value* interleave(Builder& b, Value* x, const Ints& strides, int64_t filters) {
  const auto spatial = static_cast<int64_t>(strides.size());
  const Ints order = channels_last(spatial + 2);
  Ints split(spatial + 1, 0);
  split.insert(split.end(), strides.begin(), strides.end());
  split.push_back(filters);
  Ints paired{0};
  for (int64_t axis = 1; axis <= spatial; ++axis)
    paired.insert(paired.end(), {axis, axis + spatial});
  paired.push_back(2 * spatial + 1);
  Ints growth{1};
  growth.insert(growth.end(), strides.begin(), strides.end());

  x = transpose(b, x, order);
  Value* sizes = b.op("Mul", {b.op("Shape", {x}, {{"end", int64_t{-1}}}), b.ints(growth)});
  Value* joined = b.op("Concat", {sizes, b.ints({filters})}, {{"axis", int64_t{0}}});
  x = transpose(b, b.op("Reshape", {x, b.ints(split)}), paired);
  return transpose(b, b.op("Reshape", {x, joined}, {{"allowzero", int64_t{1}}}), inverse(order));
}

Value* lower_transposed_conv(Builder& b, const Match& m) {
  const Tensor& weights = m["w"]->constant();
  const Attributes& given = b.attributes;
  // With the ranks known, the shape rule has checked the attributes.
  const size_t spatial = Builder::shape(m["x"]).size() - 2;
  if (!is_float(m["x"]) || !b.node.output()->fact.shape || spatial > 3 || weights.count() == 0 ||
      given.integer("group", 1) != 1 || given.has("output_shape") ||
      given.text("auto_pad", "NOTSET") != "NOTSET") {
    return nullptr;
  }
  const auto per_axis = [&](std::string_view name, size_t count, int64_t fallback) {
    Ints values = given.ints(name);
    values.resize(count, fallback);
    return values;
  };
  const Ints strides = per_axis("strides", spatial, 1);
  const Ints crops = per_axis("pads", 2 * spatial, 0);
  const Ints extra = per_axis("output_padding", spatial, 0);
  if (per_axis("dilations", spatial, 1) != Ints(spatial, 1)) return nullptr;
  Shape window(spatial);
  Ints pads(2 * spatial);
  Ints starts{0, 0};
  Ints ends{INT64_MAX, INT64_MAX};
  for (size_t i = 0; i < spatial; ++i) {
    const int64_t kernel = weights.shape[i + 2];
    // A Slice would not refuse to crop more than a short input gives.
    const bool may_overcrop = !Builder::shape(m["x"])[i + 2].is_constant() &&
                              crops[i] + crops[spatial + i] > kernel + extra[i];
    if (strides[i] > kernel || may_overcrop) return nullptr;
    window[i] = ceil_div(kernel, strides[i]);
    const int64_t surplus = window[i] * strides[i] - kernel - extra[i] + crops[spatial + i];
    const int64_t added = ceil_div(std::max<int64_t>(-surplus, 0), strides[i]);
    pads[i] = window[i] - 1;
    pads[spatial + i] = window[i] - 1 + added;
    starts.push_back(crops[i]);
    ends.push_back(surplus + added * strides[i] == 0 ? INT64_MAX : -(surplus + added * strides[i]));
  }
  Value* bias = m["bias"];
  if (bias != nullptr) bias = b.op("Tile", {bias, b.ints({count_of(strides)})});
  Value* phases = b.op("Conv", {m["x"], b.constant(phase_weights(weights, strides, window)), bias},
                       {{"pads", pads}});
  return b.op("Slice",
              {interleave(b, phases, strides, weights.shape[1]), b.ints(starts), b.ints(ends)});
}

const Lowerings lowerings{
    Pass::Regions,
    {
        {"resize", {"Resize(x, roi?, scales?, sizes?)"}, lower_resize},
        {"transposed-conv", {"ConvTranspose(x, $w, bias?)"}, lower_transposed_conv},
    }};

}  // namespace
}  // namespace graphkiln::cpu
