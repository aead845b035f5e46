// ONNX Runtime's attention operators, which its transformer optimizer and model builder emit.

#include <cfloat>
#include <cmath>

#include "ops/attention/heads.h"
#include "ops/core/op.h"
#include "ops/quantized/qlinear.h"

namespace graphkiln {
namespace {

using namespace helpers;
using Stage = heads::Options::Stage;

struct Operands {
  Value *q, *k, *v;
};

std::optional<float> scale_of(const Builder& b) {
  const float scale = b.attributes.real("scale", 0);
  return scale != 0 ? std::optional(scale) : std::nullopt;
}

// A padding mask holds ones and zeros, or the lengths of the sequences followed perhaps by their
// starts.
void allow_unpadded(Builder& b, heads::Mask& mask, Value* q, Value* padding) {
  const size_t rank = rank_of(padding);
  if (rank == 0 || rank > 3) unsupported("a padding mask with ", rank, " axes is not supported");
  if (rank > 1) {
    return mask.allow(unsqueeze(b, b.op("Greater", {padding, b.scalar(0, padding)}),
                                rank == 2 ? Ints{1, 2} : Ints{1}));
  }
  // Absent starts are zeros; a longer vector fails the reshape.
  Value* batch = length(b, q, 0);
  Value* both = compute(b, "Mul", batch, 2);
  Value* bounds = reshape(b, pad_to(b, padding, 0, both, 0), {both});
  mask.allow_first(slice(b, bounds, 0, 0, batch));
  mask.allow_from(slice(b, bounds, 0, batch, both));
}

// Padding only lowers a score by mask_filter_value, while later keys are hidden entirely.
heads::Result attend_padded(Builder& b, const Operands& x, Value* past, Value* padding, Value* bias,
                            Stage report = Stage::None) {
  heads::Mask unpadded(b, x.q, x.k, past);
  if (padding != nullptr) allow_unpadded(b, unpadded, x.q, padding);
  bias = unpadded.additive(b.attributes.real("mask_filter_value", -10000), bias);
  heads::Mask causal(b, x.q, x.k, past);
  if (b.attributes.flag("unidirectional")) causal.reach_ahead(0);
  return heads::attend(
      b, x.q, x.k, x.v,
      {.bias = causal.additive(-FLT_MAX, bias), .scale = scale_of(b), .report = report});
}

// Self-attention on projections that lie side by side. `past` stacks keys and values.
void attend_projected(Builder& b, Value* projected, Value* padding, Value* past, Value* bias) {
  refuse_flag(b, "do_rotary");
  refuse_flag(b, "past_present_share_buffer");
  const int64_t count = count_attribute(b, "num_heads");
  const Ints sizes = b.attributes.ints("qkv_hidden_sizes");
  Value* third = compute(b, "Div", length(b, projected, 2), 3);
  Value* widths = sizes.empty() ? concat(b, {third, third, third}, 0) : b.ints(sizes);
  const Values parts = b.op("Split", {projected, widths}, {{"axis", int64_t{2}}}, 3);
  Operands x{heads::split(b, parts[0], count), heads::split(b, parts[1], count),
             heads::split(b, parts[2], count)};
  Value* present = nullptr;
  if (past != nullptr || b.node.outputs.size() > 1) {
    present = concat(b, {unsqueeze(b, x.k, {0}), unsqueeze(b, x.v, {0})}, 0);
    if (past != nullptr) present = concat(b, {past, present}, 3);
    x.k = b.op("Squeeze", {slice(b, present, 0, 0, 1), b.ints({0})});
    x.v = b.op("Squeeze", {slice(b, present, 0, 1, 2), b.ints({0})});
  }
  Value* past_length = past != nullptr ? length(b, past, 3) : nullptr;
  b.replace({heads::merge(b, attend_padded(b, x, past_length, padding, bias).output), present});
}

void expand_attention(Builder& b) {
  refuse_input(b, 6, "past_sequence_length");
  expect_rank(b.in(0), 3, "input");
  expect_rank(b.in(1), 2, "weights");
  Value* projected = plus(b, b.op("MatMul", {b.in(0), b.in(1)}), b.in(2));
  attend_projected(b, projected, b.in(3), b.in(4), b.in(5));
}

void expand_quantized_attention(Builder& b) {
  expect_rank(b.in(0), 3, "input");
  expect_rank(b.in(1), 2, "weights");
  Value* product = scaled_product(b, {b.in(0), b.in(3), b.in(6)}, {b.in(1), b.in(4), b.in(7)});
  Value* projected = plus(b, b.cast(product, b.in(2)->fact.dtype), b.in(2));
  attend_projected(b, projected, b.in(5), b.in(8), nullptr);
}

// The query, key and value of MultiHeadAttention, with their bias added and their heads split.
Operands multi_head_operands(Builder& b) {
  if (b.in(1) == nullptr || b.in(2) == nullptr)
    unsupported("packed keys and values are not supported");
  const int64_t count = count_attribute(b, "num_heads");
  Value* bias = b.in(3);
  Value* hidden = length(b, b.in(0), -1);
  Value* twice = compute(b, "Mul", hidden, 2);
  const auto operand = [&](size_t input, Size begin, Size end) {
    // Keys and values that come with heads were cached, and have their bias already.
    if (input > 0 && rank_of(b.in(input)) == 4) return b.in(input);
    Value* part = bias != nullptr ? slice(b, bias, 0, begin, end) : nullptr;
    return heads::split(b, plus(b, b.in(input), part), count);
  };
  return {operand(0, 0, hidden), operand(1, hidden, twice), operand(2, twice, INT64_MAX)};
}

void expand_multi_head_attention(Builder& b) {
  refuse_input(b, 8, "past_sequence_length");
  refuse_input(b, 9, "cache_indirection");
  Operands x = multi_head_operands(b);
  Value* past = nullptr;
  require((b.in(6) == nullptr) == (b.in(7) == nullptr), "past_key and past_value go together");
  if (b.in(6) != nullptr) {
    past = length(b, b.in(6), 2);
    x.k = concat(b, {b.in(6), x.k}, 2);
    x.v = concat(b, {b.in(7), x.v}, 2);
  }
  const Stage report = b.node.outputs.size() > 3 ? Stage::Biased : Stage::None;
  const auto [y, scores] = attend_padded(b, x, past, b.in(4), b.in(5), report);
  b.replace({heads::merge(b, y), x.k, x.v, scores});
}

// The positions of the tokens of `x`, counted on from `first` in all or in each batch entry.
Value* positions_from(Builder& b, Value* x, Value* first) {
  return compute(b, "Add", reshape(b, first, {-1, 1}), count_up(b, length(b, x, 2)));
}

// Looks the angles up by position. The tables' width tells how much of a head turns.
Value* rotate_at(Builder& b, Value* x, Value* positions, Value* cos, Value* sin, bool interleaved) {
  expect_rank(cos, 2, "cos_cache");
  expect_rank(sin, 2, "sin_cache");
  return heads::rotate(b, x, b.op("Gather", {cos, positions}), b.op("Gather", {sin, positions}),
                       compute(b, "Mul", length(b, cos, 1), 2), interleaved);
}

void expand_rotary_embedding(Builder& b) {
  refuse_flag(b, "is_packed_batching");
  if (b.attributes.real("scale", 1) != 1) unsupported("its attribute scale is not supported");
  Value* x = b.in(0);
  Value* cos = b.in(2);
  Value* sin = b.in(3);
  if (const int64_t size = b.attributes.integer("rotary_embedding_dim", 0); size > 0) {
    cos = slice(b, cos, 1, 0, size / 2);
    sin = slice(b, sin, 1, 0, size / 2);
  }
  const bool merged = rank_of(x) == 3;
  if (merged && b.attributes.integer("num_heads", 0) != 0) {
    x = heads::split(b, x, count_attribute(b, "num_heads"));
  } else if (merged) {
    x = heads::split(b, x,
                     compute(b, "Div", length(b, x, 2), compute(b, "Mul", length(b, cos, 1), 2)));
  }
  expect_rank(x, 4, "input");
  Value* positions =
      rank_of(b.in(1)) == 2 ? b.in(1) : positions_from(b, x, reshape(b, b.in(1), {1}));
  Value* y = rotate_at(b, x, positions, cos, sin, b.attributes.flag("interleaved"));
  b.replace(merged ? heads::merge(b, y) : y);
}

void refuse_group_query_options(const Builder& b) {
  refuse_flag(b, "sliding_window_cache");
  refuse_flag(b, "kv_cache_bit_width");
  for (const char* name : {"k_quant_type", "v_quant_type"}) {
    if (b.attributes.text(name, "NONE") != "NONE")
      unsupported("its attribute ", name, " is not supported");
  }
  size_t input = 12;
  for (const char* name : {"k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"})
    refuse_input(b, input++, name);
}

Operands group_query_operands(Builder& b) {
  const int64_t count = count_attribute(b, "num_heads");
  const int64_t shared = count_attribute(b, "kv_num_heads");
  if (b.in(1) != nullptr || b.in(2) != nullptr) {
    return {heads::split(b, b.in(0), count), heads::split(b, b.in(1), shared),
            heads::split(b, b.in(2), shared)};
  }
  const Values parts =
      b.op("Split", {heads::split(b, b.in(0), count + 2 * shared), b.ints({count, shared, shared})},
           {{"axis", int64_t{1}}}, 3);
  return {parts[0], parts[1], parts[2]};
}

heads::Options group_query_options(Builder& b, const Operands& x, Value* past, Value* lengths) {
  heads::Mask mask(b, x.q, x.k, past);
  mask.allow_first(lengths);
  const int64_t window = b.attributes.integer("local_window_size", -1);
  if (b.attributes.flag("causal", true)) mask.reach_ahead(0);
  if (window > 0) mask.reach_back(window - 1);
  require(window == -1 || window > 0, "local_window_size is out of range: ", window);
  heads::Options options{.bias = mask.additive(-HUGE_VAL, b.in(10)),
                         .may_hide_rows = window > 0,
                         .scale = scale_of(b),
                         .softcap = b.attributes.real("softcap", 0),
                         .sink = b.in(11)};
  if (options.sink == nullptr && b.attributes.integer("smooth_softmax", 0) == 1)
    options.sink = b.scalar(0, x.q);
  const int64_t report = b.attributes.integer("qk_output", 0);
  if (report == 1) unsupported("its attribute qk_output = 1 is not supported");
  if (report == 2) options.report = Stage::Normalized;
  return options;
}

// In a first prompt only the first position is read, and the others follow from it.
Value* given_positions(Builder& b, Value* q, Value* total) {
  Value* first = slice(b, reshape(b, b.in(9), {-1}), 0, 0, 1);
  return b.op("Where",
              {compute(b, "Equal", total, length(b, q, 2)), positions_from(b, q, first), b.in(9)});
}

// Each batch entry has a length of its own, and the cache may be longer than all of them.
void expand_group_query_attention(Builder& b) {
  refuse_group_query_options(b);
  Operands x = group_query_operands(b);
  Value* total = reshape(b, b.cast(b.in(6), DType::Int64), {1});
  Value* lengths =
      compute(b, "Add", reshape(b, b.cast(b.in(5), DType::Int64), {length(b, x.q, 0)}), 1);
  // A first prompt may be padded on the right, and so be longer than its length.
  Value* past = compute(b, "Max", compute(b, "Sub", lengths, length(b, x.q, 2)), 0);
  if (b.attributes.flag("do_rotary")) {
    Value* positions =
        b.in(9) != nullptr ? given_positions(b, x.q, total) : positions_from(b, x.q, past);
    for (Value** turned : {&x.q, &x.k}) {
      *turned = rotate_at(b, *turned, positions, b.in(7), b.in(8),
                          b.attributes.flag("rotary_interleaved"));
    }
  }
  require((b.in(3) == nullptr) == (b.in(4) == nullptr), "past_key and past_value go together");
  const auto extend = [&](Value* cache, Value* added) {
    if (cache == nullptr) return added;
    expect_rank(cache, 4, "cache");
    return b.op("TensorScatter", {pad_to(b, cache, 2, total, 0), added, past});
  };
  Value* keys = extend(b.in(3), x.k);
  Value* values = extend(b.in(4), x.v);
  x.k = slice(b, keys, 2, 0, total);
  x.v = slice(b, values, 2, 0, total);
  const auto [y, scores] =
      heads::attend(b, x.q, x.k, x.v, group_query_options(b, x, past, lengths));
  b.replace({heads::merge(b, y), keys, values, scores});
}

const Operators registered{
    {.name = "com.microsoft.Attention",
     .inputs = {2, 7},
     .outputs = {1, 2},
     .types = Floats,
     .expand = expand_attention},
    {.name = "com.microsoft.QAttention",
     .inputs = {5, 9},
     .outputs = {1, 2},
     .types = Integers,
     .expand = expand_quantized_attention},
    {.name = "com.microsoft.MultiHeadAttention",
     .inputs = {1, 10},
     .outputs = {1, 4},
     .types = Floats,
     .expand = expand_multi_head_attention},
    {.name = "com.microsoft.GroupQueryAttention",
     .inputs = {1, 17},
     .outputs = {1, 4},
     .types = Floats,
     .expand = expand_group_query_attention},
    {.name = "com.microsoft.RotaryEmbedding",
     .inputs = {4},
     .types = Floats,
     .expand = expand_rotary_embedding},
};

}  // namespace
}  // namespace graphkiln
