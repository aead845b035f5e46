// Operators that ONNX Runtime's optimizers fuse, taken apart again for ours to fuse.

#include <algorithm>
#include <numeric>

#include "base/function_ref.h"
#include "ops/core/op.h"
#include "ops/support/builder_helpers.h"

namespace graphkiln {
namespace {

using namespace helpers;

Attributes epsilon_of(const Builder& b) {
  return {{"epsilon", b.attributes.real("epsilon", 1e-12F)}};
}

void expand_skip_layer_normalization(Builder& b) {
  Value* sum = b.op("Add", {plus(b, b.in(0), b.in(4)), b.in(1)});
  Value* y = b.op("LayerNormalization", {sum, b.in(2), b.in(3)}, epsilon_of(b));
  b.replace({y, nullptr, nullptr, sum});
}

void expand_skip_simplified_layer_normalization(Builder& b) {
  Value* sum = b.op("Add", {plus(b, b.in(0), b.in(3)), b.in(1)});
  b.replace({b.op("RMSNormalization", {sum, b.in(2)}, epsilon_of(b)), nullptr, nullptr, sum});
}

void expand_simplified_layer_normalization(Builder& b) {
  b.replace(b.op("RMSNormalization", b.node.inputs, b.attributes));
}

// `weights(input, rows)` gives some rows of a table among the inputs, or all of it for null.
void embed(Builder& b, Value* positions, FunctionRef<Value*(size_t, Value*)> weights) {
  Value* ids = b.in(0);
  expect_rank(ids, 2, "input_ids");
  if (positions == nullptr) positions = count_up(b, length(b, ids, 1));
  Value* sum = b.op("Add", {weights(2, ids), weights(3, positions)});
  if (b.in(1) != nullptr) sum = b.op("Add", {sum, weights(4, b.in(1))});
  Value* lengths = nullptr;
  if (Value* mask = b.in(7)) {
    Value* words = b.cast(b.op("Equal", {mask, b.scalar(1, mask)}), DType::Int32);
    lengths = b.op("ReduceSum", {words, b.ints({1})}, {{"keepdims", int64_t{0}}});
  } else {
    lengths = b.op("Expand", {b.constant(Tensor::scalar(int32_t{0})), length(b, ids, 0)});
  }
  Value* y =
      b.op("LayerNormalization", {sum, weights(5, nullptr), weights(6, nullptr)}, epsilon_of(b));
  b.replace({y, lengths, sum});
}

Value* rows_of(Builder& b, size_t input, Value* rows) {
  return rows != nullptr ? b.op("Gather", {b.in(input), rows}) : b.in(input);
}

void expand_embed_layer_normalization(Builder& b) {
  embed(b, b.in(8), [&](size_t input, Value* rows) { return rows_of(b, input, rows); });
}

// The five tables are followed by the mask, their scales and their zero points.
void expand_quantized_embed_layer_normalization(Builder& b) {
  embed(b, nullptr, [&](size_t input, Value* rows) {
    return b.op("DequantizeLinear", {rows_of(b, input, rows), b.in(input + 6), b.in(input + 11)});
  });
}

void expand_gelu(Builder& b) { b.replace(b.op("Gelu", {plus(b, b.in(0), b.in(1))})); }

void expand_fast_gelu(Builder& b) {
  b.replace(b.op("Gelu", {plus(b, b.in(0), b.in(1))}, {{"approximate", std::string("tanh")}}));
}

void expand_quick_gelu(Builder& b) {
  Value* gate = b.op("Sigmoid", {times(b, b.in(0), b.attributes.real("alpha", 1.702F))});
  b.replace(b.op("Mul", {b.in(0), gate}));
}

// Applies the operator that the attribute "activation" names.
Value* activate(Builder& b, Value* x, const std::vector<float>& parameters) {
  struct Activation {
    std::string_view name;
    size_t parameters;
  };
  static constexpr Activation kKnown[] = {
      {"Relu", 0},        {"Tanh", 0},     {"Sigmoid", 0},        {"HardSwish", 0},
      {"Softplus", 0},    {"Softsign", 0}, {"LeakyRelu", 1},      {"Elu", 1},
      {"HardSigmoid", 2}, {"Clip", 2},     {"ThresholdedRelu", 1}};
  const std::string name(b.attributes.text("activation", ""));
  if (name.empty()) return x;
  const auto* known = std::ranges::find(kKnown, name, &Activation::name);
  if (known == std::end(kKnown)) unsupported("the activation ", quote(name), " is not supported");
  require(parameters.size() >= known->parameters, "its activation needs ", known->parameters,
          " parameters");
  if (name == "Clip")
    return b.op(name, {x, b.scalar(parameters[0], x), b.scalar(parameters[1], x)});
  Attributes attributes;
  for (size_t i = 0; i < known->parameters; ++i)
    attributes.set(i == 0 ? "alpha" : "beta", parameters[i]);
  return b.op(name, {x}, attributes);
}

void expand_fused_conv(Builder& b) {
  Value* sum = plus(b, b.op("Conv", {b.in(0), b.in(1), b.in(2)}, b.attributes), b.in(3));
  std::vector<float> parameters;
  if (b.attributes.has("activation_params"))
    parameters = b.attributes.get<std::vector<float>>("activation_params");
  b.replace(activate(b, sum, parameters));
}

void expand_fused_gemm(Builder& b) {
  std::vector<float> parameters;
  for (const char* name : {"activation_alpha", "activation_beta"}) {
    if (!b.attributes.has(name)) break;
    parameters.push_back(b.attributes.get<float>(name));
  }
  b.replace(activate(b, b.op("Gemm", b.node.inputs, b.attributes), parameters));
}

Value* oriented(Builder& b, Value* x, std::string_view batch_flag, std::string_view flag) {
  const bool rows_lead = b.attributes.flag(batch_flag);
  const bool transposed = b.attributes.flag(flag);
  if ((!rows_lead && !transposed) || rank_of(x) < 2) return x;
  Ints order(rank_of(x));
  std::iota(order.begin(), order.end(), 0);
  if (rows_lead) std::rotate(order.begin(), order.begin() + 1, order.end() - 1);
  if (transposed) std::iter_swap(order.end() - 2, order.end() - 1);
  return transpose(b, x, order);
}

void expand_fused_matmul(Builder& b) {
  Value* product = b.op("MatMul", {oriented(b, b.in(0), "transBatchA", "transA"),
                                   oriented(b, b.in(1), "transBatchB", "transB")});
  b.replace(times(b, product, b.attributes.real("alpha", 1)));
}

const Operators registered{
    {.name = "SimplifiedLayerNormalization",
     .inputs = {2},
     .outputs = {1, 2},
     .expand = expand_simplified_layer_normalization},
    {.name = "com.microsoft.SkipLayerNormalization",
     .inputs = {3, 5},
     .outputs = {1, 4},
     .expand = expand_skip_layer_normalization},
    {.name = "com.microsoft.SkipSimplifiedLayerNormalization",
     .inputs = {3, 4},
     .outputs = {1, 4},
     .expand = expand_skip_simplified_layer_normalization},
    {.name = "com.microsoft.EmbedLayerNormalization",
     .inputs = {1, 9},
     .outputs = {1, 3},
     .expand = expand_embed_layer_normalization},
    {.name = "com.microsoft.QEmbedLayerNormalization",
     .inputs = {1, 18},
     .outputs = {1, 2},
     .expand = expand_quantized_embed_layer_normalization},
    {.name = "com.microsoft.Gelu", .expand = expand_gelu},
    {.name = "com.microsoft.BiasGelu", .inputs = {2}, .expand = expand_gelu},
    {.name = "com.microsoft.FastGelu", .inputs = {1, 2}, .expand = expand_fast_gelu},
    {.name = "com.microsoft.QuickGelu", .expand = expand_quick_gelu},
    {.name = "com.microsoft.FusedConv", .inputs = {2, 4}, .expand = expand_fused_conv},
    {.name = "com.microsoft.FusedGemm", .inputs = {2, 3}, .expand = expand_fused_gemm},
    {.name = "com.microsoft.FusedMatMul", .inputs = {2}, .expand = expand_fused_matmul},
};

}  // namespace
}  // namespace graphkiln
