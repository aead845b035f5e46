// The attention operator that onnxruntime-genai's model builder emits.

#include "ops/attention/dot_product.h"
#include "ops/core/op.h"

namespace graphkiln {
namespace {

using namespace helpers;
using Stage = heads::Options::Stage;

struct Operands {
  Value *q, *k, *v;
};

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
  const int64_t window = b.attributes.integer("local_window_size", -1);
  require(window == -1 || window > 0, "local_window_size is out of range: ", window);
  heads::Options options{.bias = b.in(10),
                         .past = past,
                         .lengths = lengths,
                         .left_window = window > 0 ? window - 1 : -1,
                         .right_window = b.attributes.flag("causal", true) ? 0 : -1,
                         .zero_hidden_rows = window > 0,
                         .scale = heads::nonzero_scale(b),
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
  return b.op("Where", {compute(b, "Equal", total, length(b, q, 2)),
                        heads::positions_from(b, q, first), b.in(9)});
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
        b.in(9) != nullptr ? given_positions(b, x.q, total) : heads::positions_from(b, x.q, past);
    for (Value** turned : {&x.q, &x.k}) {
      *turned = heads::rotate_at(b, *turned, positions, b.in(7), b.in(8),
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
    {.name = "com.microsoft.GroupQueryAttention",
     .inputs = {1, 17},
     .outputs = {1, 4},
     .types = Floats,
     .expand = expand_group_query_attention},
};

}  // namespace
}  // namespace graphkiln
