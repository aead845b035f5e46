// ONNX Runtime's attention operators, which its transformer optimizer emits.

#include <cfloat>

#include "ops/attention/cache_update.h"
#include "ops/attention/dot_product.h"
#include "ops/core/op.h"
#include "ops/quantized/qlinear.h"

namespace graphkiln {
namespace {

using namespace helpers;
using Stage = heads::Options::Stage;

struct Operands {
  Value *q, *k, *v;
};

// A padding mask holds ones and zeros, or the lengths of the sequences followed perhaps by their
// starts. 3 * batch + 2 numbers are lengths followed by offsets that only a GPU has use for.
void allow_unpadded(Builder& b, heads::Mask& mask, Value* q, Value* padding) {
  const size_t rank = rank_of(padding);
  if (rank == 0 || rank > 3) unsupported("a padding mask with ", rank, " axes is not supported");
  if (rank > 1) {
    // One column is a placeholder. Lowering all scores alike would only round them.
    Value* is_placeholder = compute(b, "Equal", length(b, padding, -1), 1);
    Value* kept = b.op("Or", {b.op("Greater", {padding, b.scalar(0, padding)}), is_placeholder});
    return mask.allow(unsqueeze(b, kept, rank == 2 ? Ints{1, 2} : Ints{1}));
  }
  Value* batch = length(b, q, 0);
  Value* both = compute(b, "Mul", batch, 2);
  Value* given = length(b, padding, 0);
  Value* has_offsets =
      compute(b, "Equal", given, compute(b, "Add", compute(b, "Mul", batch, 3), 2));
  padding = slice(b, padding, 0, 0, b.op("Where", {has_offsets, batch, given}));
  // Absent starts are zeros; a longer vector fails the reshape.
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
  bool causal = b.attributes.flag("unidirectional");
  // The scores that it reports are finite.
  if (report != Stage::None && std::exchange(causal, false)) {
    heads::Mask earlier(b, x.q, x.k, past);
    earlier.reach_ahead(0);
    bias = earlier.additive(-FLT_MAX, bias);
  }
  return heads::attend(b, x.q, x.k, x.v,
                       {.bias = bias,
                        .past = causal ? past : nullptr,
                        .right_window = causal ? 0 : -1,
                        .scale = heads::nonzero_scale(b),
                        .report = report});
}

// A cache with the new keys or values, the part of it that is filled, and how much was before.
struct Extended {
  Value *present, *filled, *past_length;
};

// A cache whose `past_length` is given has room for what is added.
Extended extend(Builder& b, Value* past, Value* added, int64_t axis, Value* past_length) {
  if (past_length == nullptr) {
    Value* present = concat(b, {past, added}, axis);
    return {present, present, length(b, past, axis)};
  }
  past_length = reshape(b, b.cast(past_length, DType::Int64), {1});
  Value* total = compute(b, "Add", past_length, length(b, added, axis));
  Value* present = caches::update(b, past, added, past_length, total, axis);
  return {present, slice(b, present, axis, 0, total), past_length};
}

// Self-attention on projections that lie side by side. `past` stacks keys and values.
void attend_projected(Builder& b, Value* projected, Value* padding, Value* past, Value* bias,
                      Value* past_length) {
  refuse_flag(b, "do_rotary");
  const bool shares = past != nullptr && b.attributes.flag("past_present_share_buffer");
  require(!shares || past_length != nullptr,
          "past_present_share_buffer needs the input past_sequence_length");
  const int64_t count = count_attribute(b, "num_heads");
  const Ints sizes = b.attributes.ints("qkv_hidden_sizes");
  Value* third = compute(b, "Div", length(b, projected, 2), 3);
  Value* widths = sizes.empty() ? concat(b, {third, third, third}, 0) : b.ints(sizes);
  const Values parts = b.op("Split", {projected, widths}, {{"axis", int64_t{2}}}, 3);
  Operands x{heads::split(b, parts[0], count), heads::split(b, parts[1], count),
             heads::split(b, parts[2], count)};
  Extended cache{};
  if (past != nullptr || b.node.outputs.size() > 1) {
    Value* added = concat(b, {unsqueeze(b, x.k, {0}), unsqueeze(b, x.v, {0})}, 0);
    cache = past != nullptr ? extend(b, past, added, 3, shares ? past_length : nullptr)
                            : Extended{added, added, nullptr};
    x.k = b.op("Squeeze", {slice(b, cache.filled, 0, 0, 1), b.ints({0})});
    x.v = b.op("Squeeze", {slice(b, cache.filled, 0, 1, 2), b.ints({0})});
  }
  Value* y = attend_padded(b, x, cache.past_length, padding, bias).output;
  b.replace({heads::merge(b, y), cache.present});
}

void expand_attention(Builder& b) {
  expect_rank(b.in(0), 3, "input");
  expect_rank(b.in(1), 2, "weights");
  Value* projected = plus(b, b.op("MatMul", {b.in(0), b.in(1)}), b.in(2));
  attend_projected(b, projected, b.in(3), b.in(4), b.in(5), b.in(6));
}

void expand_quantized_attention(Builder& b) {
  expect_rank(b.in(0), 3, "input");
  expect_rank(b.in(1), 2, "weights");
  Value* product = scaled_product(b, {b.in(0), b.in(3), b.in(6)}, {b.in(1), b.in(4), b.in(7)});
  Value* projected = plus(b, b.cast(product, b.in(2)->fact.dtype), b.in(2));
  attend_projected(b, projected, b.in(5), b.in(8), nullptr, nullptr);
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
  refuse_input(b, 9, "cache_indirection");
  Operands x = multi_head_operands(b);
  Extended keys{x.k, x.k, nullptr};
  Extended values{x.v, x.v, nullptr};
  require((b.in(6) == nullptr) == (b.in(7) == nullptr), "past_key and past_value go together");
  if (b.in(6) != nullptr) {
    keys = extend(b, b.in(6), x.k, 2, b.in(8));
    values = extend(b, b.in(7), x.v, 2, b.in(8));
  }
  const Stage report = b.node.outputs.size() > 3 ? Stage::Biased : Stage::None;
  const auto [y, scores] = attend_padded(b, {x.q, keys.filled, values.filled}, keys.past_length,
                                         b.in(4), b.in(5), report);
  b.replace({heads::merge(b, y), keys.present, values.present, scores});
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
      rank_of(b.in(1)) == 2 ? b.in(1) : heads::positions_from(b, x, reshape(b, b.in(1), {1}));
  Value* y = heads::rotate_at(b, x, positions, cos, sin, b.attributes.flag("interleaved"));
  b.replace(merged ? heads::merge(b, y) : y);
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
    {.name = "com.microsoft.RotaryEmbedding",
     .inputs = {4},
     .types = Floats,
     .expand = expand_rotary_embedding},
};

}  // namespace
}  // namespace graphkiln
