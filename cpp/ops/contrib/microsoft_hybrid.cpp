// What surrounds linear attention in hybrid language models, in terms of simpler operators.

#include <algorithm>

#include "ops/core/inference.h"
#include "ops/support/builder_helpers.h"
#include "ops/support/choice.h"
#include "ops/support/operands.h"

namespace graphkiln {
namespace {

using namespace helpers;

Value* as_float(Builder& b, Value* x) { return x != nullptr ? b.cast(x, DType::Float32) : nullptr; }
Value* reshape_like(Builder& b, Value* x, Value* like) {
  return reshape(b, x, {b.op("Shape", {like})});
}

void expand_causal_conv(Builder& b) {
  for (const char* name : {"state_window", "state_update_capacity", "state_length",
                           "input_channels", "input_channel_offset"}) {
    refuse_flag(b, name);
  }
  const int64_t channels_last = b.attributes.integer("channels_last", 0);
  const int64_t state_order = b.attributes.integer("state_channels_last", -1);
  if (state_order != -1 && state_order != channels_last)
    unsupported("its attribute state_channels_last is not supported");
  if (b.attributes.integer("ndim", 1) != 1) unsupported("its attribute ndim is not supported");
  Attributes attributes{{"activation", std::string(b.attributes.text("activation", "none"))}};
  // Left out, it lets an export use an older opset.
  if (const int64_t dilation = b.attributes.integer("dilation", 1); dilation != 1)
    attributes.set("dilation", dilation);
  if (channels_last == 0)
    return b.replace(b.op("CausalConvWithState", b.node.inputs, attributes, 2));

  // The channels may be spread over several axes.
  Value* channels = b.op("Shape", {b.in(0)}, {{"start", int64_t{2}}});
  const auto to_planes = [&](Value* x) -> Value* {
    if (x == nullptr) return nullptr;
    return transpose(b, reshape(b, x, {length(b, x, 0), length(b, x, 1), length(b, b.in(1), 0)}),
                     {0, 2, 1});
  };
  Values results = b.op("CausalConvWithState",
                        {to_planes(b.in(0)), b.in(1), b.in(2), to_planes(b.in(3))}, attributes, 2);
  for (Value*& y : results)
    y = reshape(b, transpose(b, y, {0, 2, 1}), {length(b, y, 0), length(b, y, 2), channels});
  b.replace(results);
}

void expand_linear_attention_gate(Builder& b) {
  Value* sum = b.op("Add", {as_float(b, b.in(0)), b.in(1)});
  Value* decay = b.op("Mul", {b.op("Softplus", {sum}), b.in(2)});
  b.replace({b.cast(decay, b.in(0)->fact.dtype),
             b.in(3) != nullptr ? b.op("Sigmoid", {b.in(3)}) : nullptr});
}

void infer_gated_rms_norm(Inference& rule) {
  for (const size_t input : {1, 2}) rule.expect_same_types(0, input);
  const Dim size = rule.shape(1, 1)[0];
  const Dims& x = rule.shape(0);
  require(!x.empty() && size != 0 && !differ(x.back() / size * size, x.back()),
          "its input has shape ", x, ", which does not hold groups of ", size);
  expect_shape(rule, 2, x);
}

void expand_gated_rms_norm(Builder& b) {
  Value* x = b.in(0);
  Value* size = length(b, b.in(1), 0);
  Value* groups = reshape(b, as_float(b, x),
                          {b.op("Shape", {x}, {{"end", int64_t{-1}}}),
                           compute(b, "Div", length(b, x, -1), size), size});
  Value* y = b.op("RMSNormalization", {groups, as_float(b, b.in(1))},
                  {{"epsilon", b.attributes.real("epsilon", 1e-5F)}});
  const bool sigmoid = choice<int>(b.attributes, "activation", {"silu", "swish", "sigmoid"}) == 2;
  Value* gate = b.op(sigmoid ? "Sigmoid" : "Swish", {as_float(b, b.in(2))});
  b.replace(b.cast(b.op("Mul", {reshape_like(b, y, x), gate}), x->fact.dtype));
}

void expand_gated_add(Builder& b) {
  Value* gate = b.in(2);
  if (b.in(3) != nullptr) gate = b.op("Sigmoid", {b.op("MatMul", {gate, b.in(3)})});
  b.replace(b.op("Add", {b.in(0), b.op("Mul", {b.in(1), gate})}));
}

// For each rotary pair, which of the three positions turns it: time, height or width.
Ints streams_of_pairs(const Attributes& attributes) {
  constexpr int64_t kMostPairs = 1 << 16;
  const Ints& sections = attributes.get<Ints>("mrope_section");
  const int64_t layout = attributes.integer("mrope_layout", 0);
  require(sections.size() == 3 && std::ranges::min(sections) >= 0 &&
              std::ranges::max(sections) <= kMostPairs,
          "mrope_section must be three counts of pairs, but is ", sections);
  require(layout == 0 || layout == 1, "its mrope_layout ", layout, " is unknown");
  Ints streams;
  for (int64_t stream = 0; stream < 3; ++stream)
    streams.insert(streams.end(), sections[stream], stream);
  for (int64_t i = 0; layout == 1 && i < std::ssize(streams); ++i)
    streams[i] = i < 3 * sections[i % 3] ? i % 3 : 0;
  return streams;
}

void expand_multimodal_rotary_embedding(Builder& b) {
  refuse_flag(b, "is_packed_batching");
  Value* ids = b.in(1);
  expect_rank(ids, 3, "position_ids");
  const Ints streams = streams_of_pairs(b.attributes);
  const int64_t pairs = std::ssize(streams);
  const int64_t size = b.attributes.integer("rotary_embedding_dim", 0);
  require(pairs > 0 && (size == 0 || size == 2 * pairs),
          "mrope_section must add up to half the rotary size");
  Value* positions =
      b.op("Gather", {transpose(b, ids, {1, 2, 0}), b.ints(streams)}, {{"axis", int64_t{2}}});
  const auto angles = [&](Value* table) {
    Value* rows =
        b.op("GatherElements", {table, b.op("Flatten", {positions}, {{"axis", int64_t{2}}})});
    return times(b, reshape_like(b, rows, positions), b.attributes.real("scale", 1));
  };
  Attributes attributes{{"interleaved", b.attributes.integer("interleaved", 0)},
                        {"rotary_embedding_dim", size}};
  if (b.attributes.flag("num_heads")) attributes.set("num_heads", count_attribute(b, "num_heads"));
  b.replace(b.op("RotaryEmbedding", {b.in(0), angles(b.in(2)), angles(b.in(3))}, attributes));
}

enum class Gate : uint8_t { None, Softplus, Sigmoid };

// Each has two names.
Gate gate_of(const Builder& b) {
  const int index =
      choice<int>(b.attributes, "gate_activation", {"none", "softplus", "qwen", "sigmoid", "kda"});
  return static_cast<Gate>((index + 1) / 2);
}

// GatedDeltaNet's decay, by token, head and perhaps key element.
Value* gated_decay(Builder& b) {
  Value* decay = as_float(b, b.in(4));
  if (decay == nullptr || gate_of(b) == Gate::None) return decay;
  require(b.in(7) != nullptr && b.in(8) != nullptr, "its gate_activation needs a_log and dt_bias");
  if (rank_of(decay) < rank_of(b.in(0))) decay = unsqueeze(b, decay, {-1});
  const auto by_head = [&](Value* x) { return reshape(b, x, {length(b, decay, -2), -1}); };
  Value* rate = b.op("Exp", {by_head(b.in(7))});
  Value* sum = b.op("Add", {decay, by_head(b.in(8))});
  if (gate_of(b) == Gate::Softplus)
    return b.op("Mul", {b.op("Softplus", {sum}), b.op("Neg", {rate})});
  return times(b, b.op("Sigmoid", {b.op("Mul", {sum, rate})}),
               b.attributes.real("gate_lower_bound", -5));
}

Values delta_attention(Builder& b, Values operands, int64_t query_heads, int64_t heads) {
  return b.op("com.microsoft.LinearAttention", std::move(operands),
              {{"q_num_heads", query_heads},
               {"kv_num_heads", heads},
               {"scale", b.attributes.real("scale", 0)},
               {"update_rule", std::string(b.attributes.text("update_rule", "gated_delta"))}},
              2);
}

// Where only a run can count the heads, each becomes an entry of the batch.
Values delta_attention_by_head(Builder& b, Values operands) {
  Value* batch = length(b, operands[0], 0);
  Value* tokens = length(b, operands[0], 1);
  Value* heads = length(b, b.in(2), -2);
  Value* entries = compute(b, "Mul", batch, heads);
  Value *key_size = length(b, b.in(0), -1), *value_size = length(b, b.in(2), -1);
  for (size_t i = 0; i < operands.size(); ++i) {
    Value*& x = operands[i];
    if (x == nullptr) continue;
    if (i == 3) {
      x = reshape(b, x, {entries, 1, key_size, value_size});
      continue;
    }
    Value* own = i < 2 ? length(b, b.in(i), -2) : compute(b, "Min", heads, length(b, x, 2));
    Value* size = compute(b, "Div", length(b, x, 2), own);
    x = transpose(b, reshape(b, x, {batch, tokens, own, 1, size}), {0, 2, 3, 1, 4});
    x = b.op("Expand", {x, concat(b, {compute(b, "Div", heads, own), b.ints({1, 1})}, 0)});
    x = reshape(b, x, {entries, tokens, size});
  }
  const Values results = delta_attention(b, std::move(operands), 1, 1);
  return {transpose(b, reshape(b, results[0], {batch, heads, tokens, value_size}), {0, 2, 1, 3}),
          reshape(b, results[1], {batch, heads, key_size, value_size})};
}

// LinearAttention with its gates folded in, its heads on an axis, and its state transposed.
void expand_gated_delta_net(Builder& b) {
  refuse_input(b, 3, "cu_seqlens");
  refuse_flag(b, "state_update_capacity");
  if (b.in(1) == nullptr || b.in(2) == nullptr)
    unsupported("packed queries, keys and values are not supported");
  Value* past = b.in(6);
  const size_t rank = rank_of(b.in(0));
  require(rank == 4 || (rank == 3 && past != nullptr),
          "its query needs 4 axes, or 3 and an initial_state");
  const auto heads_of = [&](Value* x) {
    expect_rank(x, rank, "key or value");
    return Builder::shape(x)[rank - 2];
  };
  Value* batch = length(b, rank == 4 ? b.in(0) : past, 0);
  const auto merged = [&](Value* x) -> Value* {
    if (x == nullptr) return nullptr;
    x = b.op("Flatten", {as_float(b, x)}, {{"axis", static_cast<int64_t>(rank - 2)}});
    Value* tokens = rank == 4 ? length(b, b.in(0), 1) : compute(b, "Div", length(b, x, 0), batch);
    return reshape(b, x, {batch, tokens, length(b, x, 1)});
  };
  const double epsilon = gate_of(b) == Gate::Sigmoid ? 1e-6 : 1e-12;  // as ONNX Runtime has it
  const auto normalized = [&](Value* x) {
    if (!b.attributes.flag("qk_l2_norm")) return x;
    x = as_float(b, x);
    Value* sum = b.op("ReduceSum", {b.op("Mul", {x, x}), b.ints({-1})});
    return b.op("Div", {x, b.op("Sqrt", {b.op("Add", {sum, b.scalar(epsilon, x)})})});
  };
  Value* beta = as_float(b, b.in(5));
  if (choice<int>(b.attributes, "beta_activation", {"none", "sigmoid"}) == 1 && beta != nullptr)
    beta = b.op("Sigmoid", {beta});
  const Values operands{merged(normalized(b.in(0))),
                        merged(normalized(b.in(1))),
                        merged(b.in(2)),
                        past != nullptr ? transpose(b, past, {0, 1, 3, 2}) : nullptr,
                        merged(gated_decay(b)),
                        merged(beta)};
  const Dim queries = heads_of(b.in(0)), values = heads_of(b.in(2));
  const Values results = queries.is_constant() && values.is_constant()
                             ? delta_attention(b, operands, queries.value(), values.value())
                             : delta_attention_by_head(b, operands);
  b.replace({b.cast(reshape_like(b, results[0], b.in(2)), b.in(0)->fact.dtype),
             transpose(b, results[1], {0, 1, 3, 2})});
}

const Operators registered{
    {.name = "com.microsoft.CausalConvWithState",
     .inputs = {2, 4},
     .outputs = {2, 3},
     .types = Floats,
     .expand = expand_causal_conv},
    {.name = "com.microsoft.LinearAttentionGate",
     .inputs = {3, 4},
     .outputs = {1, 2},
     .types = Floats,
     .expand = expand_linear_attention_gate},
    {.name = "com.microsoft.GatedRMSNorm",
     .inputs = {3},
     .types = Floats,
     .infer = infer_gated_rms_norm,
     .expand = expand_gated_rms_norm},
    {.name = "com.microsoft.GatedAdd",
     .inputs = {3, 4},
     .types = Floats,
     .expand = expand_gated_add},
    {.name = "com.microsoft.MRotaryEmbedding",
     .inputs = {4},
     .types = Floats,
     .expand = expand_multimodal_rotary_embedding},
    {.name = "com.microsoft.GatedDeltaNet",
     .inputs = {1, 11},
     .outputs = {1, 3},
     .types = Floats,
     .expand = expand_gated_delta_net},
};

}  // namespace
}  // namespace graphkiln
