// The standard's attention operators.

#include <cmath>

#include "ops/attention/dot_product.h"
#include "ops/core/any_rank.h"
#include "ops/core/op.h"

namespace graphkiln {
namespace {

using namespace helpers;

int64_t window_size(const Builder& b, std::string_view name) {
  const int64_t size = b.attributes.integer(name, -1);
  require(size >= -1, "attribute ", name, " is out of range: ", size);
  return size;
}

// An input with its heads on axis 1.
Value* by_heads(Builder& b, size_t input, bool merged, std::string_view heads) {
  Value* x = with_rank(b, b.in(input), merged ? 3 : 4);
  return merged ? heads::split(b, x, count_attribute(b, heads)) : x;
}

void add_mask(Builder& b, Value* q, Value* k, heads::Options& options) {
  Value* given = b.in(3);
  Value* valid_keys = b.in(6);
  Value* past = nullptr;
  if (b.in(4) != nullptr) past = length(b, b.in(4), 2);
  if (valid_keys != nullptr) {
    require(past == nullptr, "it cannot take both nonpad_kv_seqlen and past_key");
    expect_rank(valid_keys, 1, "nonpad_kv_seqlen");
    past = compute(b, "Sub", valid_keys, length(b, q, 2));
  }
  options.past = past;
  options.lengths = valid_keys;
  options.left_window = window_size(b, "left_window_size");
  options.right_window = window_size(b, "right_window_size");
  if (b.attributes.flag("is_causal")) options.right_window = 0;
  options.zero_hidden_rows = given != nullptr || valid_keys != nullptr || options.left_window >= 0;
  if (given != nullptr) {
    given = given->fact.dtype == DType::Bool
                ? b.op("Where", {given, b.scalar(0, q), b.scalar(-HUGE_VAL, q)})
                : b.cast(given, q->fact.dtype);
    if (rank_of(given) > 0) given = pad_to(b, given, -1, length(b, k, 2), -HUGE_VAL);
  }
  options.bias = given;
}

void expand_attention(Builder& b) {
  const bool merged = rank_of(b.in(0)) == 3;
  Value* q = by_heads(b, 0, merged, "q_num_heads");
  expect_rank(q, 4, "query");
  Value* k = by_heads(b, 1, merged, "kv_num_heads");
  Value* v = by_heads(b, 2, merged, "kv_num_heads");
  expect_rank(k, 4, "key");
  require((b.in(4) == nullptr) == (b.in(5) == nullptr), "past_key and past_value go together");
  if (b.in(4) != nullptr) {
    k = concat(b, {b.in(4), k}, 2);
    v = concat(b, {b.in(5), v}, 2);
  }

  heads::Options options{.softcap = b.attributes.real("softcap", 0)};
  add_mask(b, q, k, options);
  if (b.attributes.has("scale")) options.scale = b.attributes.get<float>("scale");
  if (b.attributes.has("softmax_precision"))
    options.softmax_type = dtype_from_onnx(b.attributes.get<int64_t>("softmax_precision"));
  const int64_t stage = b.attributes.integer("qk_matmul_output_mode", 0);
  require(stage >= 0 && stage <= 3, "qk_matmul_output_mode ", stage, " is unknown");
  if (b.node.outputs.size() > 3) options.report = static_cast<heads::Options::Stage>(stage);
  const auto [y, scores] = heads::attend(b, q, k, v, options);
  b.replace({merged ? heads::merge(b, y) : y, k, v, scores});
}

void expand_rotary_embedding(Builder& b) {
  const bool merged = rank_of(b.in(0)) == 3;
  Value* x = by_heads(b, 0, merged, "num_heads");
  expect_rank(x, 4, "input");
  const auto angles = [&](Value* table) {
    return b.in(3) != nullptr ? b.op("Gather", {table, b.in(3)}) : table;
  };
  const int64_t size = b.attributes.integer("rotary_embedding_dim", 0);
  require(size >= 0, "rotary_embedding_dim is negative");
  Value* y =
      heads::rotate(b, x, angles(b.in(1)), angles(b.in(2)), size, b.attributes.flag("interleaved"));
  b.replace(merged ? heads::merge(b, y) : y);
}

const Operators registered{
    {.name = "Attention",
     .inputs = {3, 7},
     .outputs = {1, 4},
     .types = Floats,
     .expand = expand_attention},
    {.name = "RotaryEmbedding",
     .inputs = {3, 4},
     .types = Floats,
     .expand = expand_rotary_embedding},
};

}  // namespace
}  // namespace graphkiln
