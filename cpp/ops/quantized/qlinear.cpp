// Operators on quantized tensors that carry their scales and zero points as inputs. Products keep
// exact integer sums; everything else is computed between a dequantization and a quantization.

#include "ops/quantized/qlinear.h"

#include <algorithm>
#include <numeric>

#include "ops/core/op.h"
#include "ops/support/builder_helpers.h"

namespace graphkiln {
namespace {

using namespace helpers;

Value* real(Builder& b, Value* x) { return b.cast(x, DType::Float32); }

// The three inputs from `first` on.
Quantized operand(const Builder& b, size_t first) {
  require(b.in(first) != nullptr && b.in(first + 1) != nullptr,
          "an input that it needs is missing");
  return {b.in(first), b.in(first + 1), b.in(first + 2)};
}

// A vector of parameters for a product's left operand runs down its rows.
Value* per_row(Builder& b, Value* parameters) {
  const bool vector =
      parameters != nullptr && rank_of(parameters) == 1 && Builder::shape(parameters)[0] != 1;
  return vector ? unsqueeze(b, parameters, {1}) : parameters;
}

// Parameters broadcast here, which is more than DequantizeLinear can do.
Value* dequantize_broadcast(Builder& b, const Quantized& x) {
  Value* values = real(b, x.values);
  if (x.zero != nullptr) values = b.op("Sub", {values, real(b, x.zero)});
  return b.op("Mul", {values, real(b, x.scale)});
}

Value* dequantize(Builder& b, size_t first) {
  const Quantized x = operand(b, first);
  return b.op("DequantizeLinear", {x.values, x.scale, x.zero});
}

// To the scale and zero point at the inputs from `first` on, or else to the first input's type.
Value* quantize(Builder& b, Value* x, size_t first) {
  Value* zero = b.in(first + 1) != nullptr ? b.in(first + 1) : b.scalar(0, b.in(0));
  return b.op("QuantizeLinear", {x, real(b, b.in(first)), zero});
}

// Scales integer sums to the output's steps with a single multiplication, as the standard does.
Value* requantize(Builder& b, Value* sums, Value* scale, size_t first) {
  Value* steps = b.op("Mul", {real(b, sums), b.op("Div", {scale, real(b, b.in(first))})});
  return b.op("QuantizeLinear", {steps, b.scalar(1, steps), b.in(first + 1)});
}

Value* integer_product(Builder& b, const Quantized& left, const Quantized& right) {
  return b.op("MatMulInteger", {left.values, right.values, left.zero, right.zero});
}

Value* product_scale(Builder& b, const Quantized& left, const Quantized& right) {
  return b.op("Mul", {real(b, per_row(b, left.scale)), real(b, right.scale)});
}

void expand_qlinear_matmul(Builder& b) {
  const Quantized left = operand(b, 0);
  const Quantized right = operand(b, 3);
  if (is(left.values->fact.dtype, Floats) || is(right.values->fact.dtype, Floats)) {
    const Quantized rows{left.values, per_row(b, left.scale), per_row(b, left.zero)};
    Value* product =
        b.op("MatMul", {dequantize_broadcast(b, rows), dequantize_broadcast(b, right)});
    return b.replace(quantize(b, product, 6));
  }
  b.replace(requantize(b, integer_product(b, left, right), product_scale(b, left, right), 6));
}

void expand_qlinear_conv(Builder& b) {
  const Quantized x = operand(b, 0);
  const Quantized w = operand(b, 3);
  Value* sums = b.op("ConvInteger", {x.values, w.values, x.zero, w.zero}, b.attributes);
  Ints channel_shape(rank_of(w.values), 1);
  require(channel_shape.size() >= 3, "its weights need at least 3 axes");
  channel_shape[1] = -1;
  const auto per_channel = [&](Value* v) { return b.op("Reshape", {v, b.ints(channel_shape)}); };
  if (b.in(8) != nullptr) sums = b.op("Add", {sums, per_channel(b.in(8))});
  b.replace(requantize(b, sums, per_channel(b.op("Mul", {x.scale, w.scale})), 6));
}

void expand_qgemm(Builder& b) {
  Quantized left = operand(b, 0);
  Quantized right = operand(b, 3);
  expect_rank(left.values, 2, "input A");
  expect_rank(right.values, 2, "input B");
  if (b.attributes.flag("transA")) left.values = transpose(b, left.values, {1, 0});
  if (b.attributes.flag("transB")) right.values = transpose(b, right.values, {1, 0});
  Value* sums = plus(b, integer_product(b, left, right), b.in(6));
  Value* scale = times(b, product_scale(b, left, right), b.attributes.real("alpha", 1));
  b.replace(b.in(7) != nullptr ? requantize(b, sums, scale, 7)
                               : b.op("Mul", {real(b, sums), scale}));
}

void expand_matmul_integer_to_float(Builder& b) {
  Value* product = scaled_product(b, {b.in(0), b.in(2), b.in(4)}, {b.in(1), b.in(3), b.in(5)});
  b.replace(plus(b, b.cast(product, b.in(2)->fact.dtype), b.in(6)));
}

void expand_dynamic_quantize_matmul(Builder& b) {
  const Values a = b.op("DynamicQuantizeLinear", {b.in(0)}, {}, 3);
  b.replace(plus(b, scaled_product(b, {a[0], a[1], a[2]}, operand(b, 1)), b.in(4)));
}

// Only the weights are quantized here: inputs and states keep their full precision.
void expand_dynamic_quantize_lstm(Builder& b) {
  Values inputs = b.node.inputs;
  inputs.resize(8);
  for (const size_t weights : {1, 2}) {
    expect_rank(b.in(weights), 3, "weights");
    const auto per_gate = [&](Value* v) { return reshape(b, v, {length(b, v, 0), 1, -1}); };
    const size_t first = 6 + 2 * weights;
    Value* matrix =
        dequantize_broadcast(b, {b.in(weights), per_gate(b.in(first)), per_gate(b.in(first + 1))});
    inputs[weights] = transpose(b, matrix, {0, 2, 1});
  }
  b.replace(b.op("LSTM", inputs, b.attributes, b.node.outputs.size()));
}

// Add for com.microsoft.QLinearAdd.
std::string real_type(const Builder& b) {
  return b.node.type.substr(std::string_view("com.microsoft.QLinear").size());
}

void expand_unary(Builder& b) {
  b.replace(quantize(b, b.op(real_type(b), {dequantize(b, 0)}, b.attributes), 3));
}

void expand_binary(Builder& b) {
  b.replace(quantize(b, b.op(real_type(b), {dequantize(b, 0), dequantize(b, 3)}), 6));
}

void expand_pool(Builder& b) {
  if (!b.attributes.flag("channels_last")) return expand_unary(b);
  Ints to_first(rank_of(b.in(0)));
  require(to_first.size() >= 3, "its input needs at least 3 axes");
  std::iota(to_first.begin(), to_first.end(), 0);
  Ints to_last = to_first;
  std::rotate(to_first.begin() + 1, to_first.end() - 1, to_first.end());
  std::rotate(to_last.begin() + 1, to_last.begin() + 2, to_last.end());
  Value* pooled = b.op(real_type(b), {transpose(b, dequantize(b, 0), to_first)}, b.attributes);
  b.replace(quantize(b, transpose(b, pooled, to_last), 3));
}

void expand_softmax(Builder& b) {
  if (b.attributes.get<int64_t>("opset") >= 13) return expand_unary(b);
  Value* x = dequantize(b, 0);
  Value* rows = b.op("Flatten", {x}, {{"axis", b.attributes.integer("axis", -1)}});
  b.replace(quantize(b, reshape(b, b.op("Softmax", {rows}), {b.op("Shape", {x})}), 3));
}

void expand_concat(Builder& b) {
  Values parts;
  for (size_t i = 2; i < b.node.inputs.size(); i += 3) parts.push_back(dequantize(b, i));
  b.replace(quantize(b, b.op("Concat", parts, b.attributes), 0));
}

void expand_where(Builder& b) {
  b.replace(quantize(b, b.op("Where", {b.in(0), dequantize(b, 1), dequantize(b, 4)}), 7));
}

// Zero points may be left out, also ahead of inputs that may not; the expansions check those.
constexpr Arity kUnary{2, 5}, kBinary{2, 8};

const Operators registered{
    {.name = "QLinearMatMul", .inputs = {8}, .types = Numbers, .expand = expand_qlinear_matmul},
    {.name = "QLinearConv", .inputs = {8, 9}, .types = Integers, .expand = expand_qlinear_conv},
    {.name = "com.microsoft.QGemm", .inputs = {6, 9}, .expand = expand_qgemm},
    {.name = "com.microsoft.MatMulIntegerToFloat",
     .inputs = {4, 7},
     .expand = expand_matmul_integer_to_float},
    {.name = "com.microsoft.DynamicQuantizeMatMul",
     .inputs = {3, 5},
     .expand = expand_dynamic_quantize_matmul},
    {.name = "com.microsoft.DynamicQuantizeLSTM",
     .inputs = {3, 12},
     .outputs = {1, 3},
     .expand = expand_dynamic_quantize_lstm},
    {.name = "com.microsoft.QLinearAdd", .inputs = kBinary, .expand = expand_binary},
    {.name = "com.microsoft.QLinearMul", .inputs = kBinary, .expand = expand_binary},
    {.name = "com.microsoft.QLinearSigmoid", .inputs = kUnary, .expand = expand_unary},
    {.name = "com.microsoft.QLinearLeakyRelu", .inputs = kUnary, .expand = expand_unary},
    {.name = "com.microsoft.QLinearSoftmax", .inputs = kUnary, .expand = expand_softmax},
    {.name = "com.microsoft.QLinearAveragePool", .inputs = kUnary, .expand = expand_pool},
    {.name = "com.microsoft.QLinearGlobalAveragePool", .inputs = kUnary, .expand = expand_pool},
    {.name = "com.microsoft.QLinearConcat", .inputs = {5, kMany}, .expand = expand_concat},
    {.name = "com.microsoft.QLinearWhere", .inputs = {9}, .expand = expand_where},
};

}  // namespace

Value* scaled_product(Builder& b, const Quantized& left, const Quantized& right) {
  return b.op("Mul", {real(b, integer_product(b, left, right)), product_scale(b, left, right)});
}

}  // namespace graphkiln
