// Other spellings of standard operators: the experimental ones that opset 10 dropped, and those
// that ONNX Runtime had before the standard did or keeps for another layout.

#include <algorithm>
#include <numeric>

#include "ops/core/inference.h"
#include "ops/support/builder_helpers.h"

namespace graphkiln {
namespace {

using namespace helpers;

void rename(Builder& b, std::string type) {
  b.replace(b.op(std::move(type), b.node.inputs, b.attributes));
}

void expand_identity(Builder& b) { rename(b, "Identity"); }

void expand_affine(Builder& b) {
  Value* scaled = times(b, b.in(0), b.attributes.real("alpha", 1));
  b.replace(plus(b, scaled, b.scalar(b.attributes.real("beta", 0), scaled)));
}

void expand_scale(Builder& b) {
  b.replace(b.op("Mul", {b.in(0), b.scalar(b.attributes.real("scale", 1), b.in(0))}));
}

// alpha * f(beta * x).
void stretch(Builder& b, std::string function) {
  Value* y = b.op(std::move(function), {times(b, b.in(0), b.attributes.get<float>("beta"))});
  b.replace(times(b, y, b.attributes.get<float>("alpha")));
}

void expand_image_scaler(Builder& b) {
  expect_rank(b.in(0), 4, "input");
  Value* y = b.op("Mul", {b.in(0), b.scalar(b.attributes.real("scale", 1), b.in(0))});
  if (!b.attributes.has("bias")) return b.replace(y);
  Value* bias = b.constant(Tensor::of(b.attributes.get<std::vector<float>>("bias")));
  b.replace(plus(b, y, reshape(b, b.cast(bias, y->fact.dtype), {length(b, y, 1), 1, 1})));
}

// Split refuses a part that does not fit, where Slice would shorten it.
void expand_crop(Builder& b) {
  const Ints& border = b.attributes.get<Ints>("border");  // left, top, right, bottom
  const Ints size = b.attributes.ints("scale");           // height, width
  require(border.size() == 4, "its border needs 4 numbers, but is ", border);
  require(size.empty() || size.size() == 2, "its scale needs 2 numbers, but is ", size);
  Value* y = b.in(0);
  expect_rank(y, 4, "input");
  for (const int64_t axis : {2, 3}) {
    const int64_t before = border[3 - axis];
    const int64_t stated = size.empty() ? border[5 - axis] : size[axis - 2];
    require(before >= 0 && stated >= 0, "its border and scale cannot be negative");
    Value* rest = compute(b, "Sub", length(b, y, axis), checked_add(before, stated));
    Values parts{b.ints({before}), b.ints({stated}), rest};
    if (size.empty()) std::swap(parts[1], parts[2]);
    y = b.op("Split", {y, concat(b, parts, 0)}, {{"axis", axis}}, 3)[1];
  }
  b.replace(y);
}

void expand_expand_dims(Builder& b) {
  b.replace(b.op("Unsqueeze", {b.in(0), reshape(b, b.cast(b.in(1), DType::Int64), {1})}));
}

void expand_grid_sample(Builder& b) {
  Attributes attributes = b.attributes;
  const std::string_view mode = b.attributes.text("mode", "bilinear");
  if (mode == "bilinear" || mode == "bicubic") attributes.set("mode", std::string(mode.substr(2)));
  b.replace(b.op("GridSample", b.node.inputs, attributes));
}

void expand_pad(Builder& b) {
  Value* fill = b.in(2) != nullptr ? reshape(b, b.in(2), {}) : nullptr;
  b.replace(b.op("Pad", {b.in(0), reshape(b, b.in(1), {-1}), fill}, b.attributes));
}

void expand_range(Builder& b) {
  Values scalars{b.in(0), b.in(1), b.in(2) != nullptr ? b.in(2) : b.scalar(1, b.in(0))};
  for (Value*& number : scalars) number = reshape(b, number, {});
  b.replace(b.op("Range", scalars));
}

void expand_unique(Builder& b) {
  expect_rank(b.in(0), 1, "input");
  const Values results = b.op("Unique", {b.in(0)}, {{"sorted", int64_t{0}}}, 4);
  b.replace({results[0], results[2], results[3]});
}

void infer_matmul_16(Inference& rule) {
  for (const size_t input : {0, 1}) {
    const DType dtype = rule.dtype(input);
    require(dtype == DType::Int16 || dtype == DType::UInt16, "its input ", input,
            " cannot have type ", dtype);
  }
  const bool is_signed = is(rule.dtype(0), Signed) || is(rule.dtype(1), Signed);
  rule.set_type(0, is_signed ? DType::Int32 : DType::UInt32);
}

void expand_matmul_16(Builder& b) {
  const DType wide = b.node.outputs[0]->fact.dtype;
  const auto product_in = [&](DType dtype) {
    return b.op("MatMul", {b.cast(b.in(0), dtype), b.cast(b.in(1), dtype)});
  };
  // Up to this depth, sums are exact in float64, which multiplies faster. They wrap afterwards.
  constexpr int64_t kExactDepth = int64_t{1} << 21;
  const auto& shape = b.in(0)->fact.shape;
  const bool exact = shape && !shape->empty() && shape->back().is_constant() &&
                     shape->back().value() <= kExactDepth;
  b.replace(exact ? b.cast(b.cast(product_in(DType::Float64), DType::Int64), wide)
                  : product_in(wide));
}

// Pads that only a run knows are cut off the whole result.
void expand_conv_transpose(Builder& b) {
  Value* pads = b.in(2);
  const std::string_view automatic = b.attributes.text("auto_pad", "NOTSET");
  const bool stated = pads != nullptr && (automatic.empty() || automatic == "NOTSET");
  if (!stated || pads->constant()) {
    Attributes attributes = b.attributes;
    if (stated) attributes.set("pads", pads->constant().to_ints());
    return b.replace(b.op("ConvTranspose", {b.in(0), b.in(1), b.in(3)}, attributes));
  }
  Value* whole = b.op("ConvTranspose", {b.in(0), b.in(1)}, b.attributes);
  Value* spatial = b.op("Shape", {b.in(1)}, {{"start", int64_t{2}}});
  Value* rank = length(b, spatial, 0);
  Value* axes = compute(b, "Add", count_up(b, rank), 2);
  Value* y = b.op("Pad", {whole, b.op("Neg", {pads}), nullptr, axes});
  if (b.in(3) == nullptr) return b.replace(y);
  Value* ones = b.op("Expand", {b.ints({1}), rank});
  b.replace(plus(b, y, reshape(b, b.in(3), {length(b, y, 1), ones})));
}

// Applies an operator on images to a first input that has its channels last.
void on_channels_last(Builder& b, std::string type, size_t rank) {
  require(rank >= 3, "its input needs at least 3 axes");
  Ints to_first(rank);
  std::iota(to_first.begin(), to_first.end(), 0);
  Ints to_last = to_first;
  std::rotate(to_first.begin() + 1, to_first.end() - 1, to_first.end());
  std::rotate(to_last.begin() + 1, to_last.begin() + 2, to_last.end());
  Values inputs = b.node.inputs;
  inputs[0] = transpose(b, inputs[0], to_first);
  b.replace(transpose(b, b.op(std::move(type), inputs, b.attributes), to_last));
}

void expand_qlinear_conv(Builder& b) {
  if (!b.attributes.flag("channels_last")) return rename(b, "QLinearConv");
  on_channels_last(b, "QLinearConv", rank_of(b.in(3)));
}

void expand_nhwc_max_pool(Builder& b) {
  on_channels_last(b, "MaxPool", b.attributes.get<Ints>("kernel_shape").size() + 2);
}

const Operators registered{
    {.name = "Affine", .types = Floats, .expand = expand_affine},
    {.name = "Crop", .expand = expand_crop},
    {.name = "DynamicSlice", .inputs = {3, 4}, .expand = [](Builder& b) { rename(b, "Slice"); }},
    {.name = "ImageScaler", .types = Floats, .expand = expand_image_scaler},
    {.name = "MemcpyFromHost", .types = Anything, .expand = expand_identity},
    {.name = "MemcpyToHost", .types = Anything, .expand = expand_identity},
    {.name = "ParametricSoftplus",
     .types = Floats,
     .expand = [](Builder& b) { stretch(b, "Softplus"); }},
    {.name = "Scale", .types = Floats, .expand = expand_scale},
    {.name = "ScaledTanh", .types = Floats, .expand = [](Builder& b) { stretch(b, "Tanh"); }},
    {.name = "com.microsoft.ConvTransposeWithDynamicPads",
     .inputs = {2, 4},
     .expand = expand_conv_transpose},
    {.name = "com.microsoft.ExpandDims", .inputs = {2}, .expand = expand_expand_dims},
    {.name = "com.microsoft.GatherND",
     .inputs = {2},
     .expand = [](Builder& b) { rename(b, "GatherND"); }},
    {.name = "com.microsoft.GridSample", .inputs = {2}, .expand = expand_grid_sample},
    {.name = "com.microsoft.MatMulInteger16",
     .inputs = {2},
     .infer = infer_matmul_16,
     .expand = expand_matmul_16},
    {.name = "com.microsoft.NhwcMaxPool", .expand = expand_nhwc_max_pool},
    {.name = "com.microsoft.Pad", .inputs = {2, 3}, .expand = expand_pad},
    {.name = "com.microsoft.QLinearConv", .inputs = {8, 9}, .expand = expand_qlinear_conv},
    {.name = "com.microsoft.Range", .inputs = {2, 3}, .types = Numbers, .expand = expand_range},
    {.name = "com.microsoft.SampleOp", .expand = expand_identity},
    {.name = "com.microsoft.TransposeMatMul",
     .inputs = {2},
     .expand = [](Builder& b) { rename(b, "com.microsoft.FusedMatMul"); }},
    {.name = "com.microsoft.Trilu",
     .inputs = {1, 2},
     .expand = [](Builder& b) { rename(b, "Trilu"); }},
    {.name = "com.microsoft.Unique", .outputs = {1, 3}, .expand = expand_unique},
};

}  // namespace
}  // namespace graphkiln
