// Layers that ONNX Runtime has for particular language models, in terms of general operators.

#include <algorithm>
#include <cmath>

#include "ops/core/op.h"
#include "ops/support/builder_helpers.h"

namespace graphkiln {
namespace {

using namespace helpers;

Value* real(Builder& b, Value* x) { return b.cast(x, DType::Float32); }
Value* narrow(Builder& b, Value* x) { return b.cast(x, b.in(0)->fact.dtype); }
Value* shape_of(Builder& b, Value* x) { return b.op("Shape", {x}); }
Value* gather(Builder& b, Value* x, Value* indices, int64_t axis) {
  return b.op("Gather", {x, indices}, {{"axis", axis}});
}
Value* filled(Builder& b, Value* scalar, Values sizes) {
  return b.op("Expand", {scalar, concat(b, std::move(sizes), 0)});
}
Value* sum_along(Builder& b, Value* x, int64_t axis) {
  return b.op("ReduceSum", {x, b.ints({axis})}, {{"keepdims", int64_t{0}}});
}

// Cuts the last axis in two, of which the first has `count` entries.
Value* unflatten(Builder& b, Value* x, Size count) {
  Value* leading = b.op("Shape", {x}, {{"end", int64_t{-1}}});
  return reshape(b, x, {leading, count, compute(b, "Div", length(b, x, -1), count)});
}

// The residual streams of hyper-connections, as [..., branches, width] in float32.
Value* streams_of(Builder& b) {
  Value* x = real(b, b.in(0));
  return b.attributes.flag("num_branches") ? unflatten(b, x, count_attribute(b, "num_branches"))
                                           : x;
}

void replace_streams(Builder& b, Value* streams) {
  b.replace(narrow(b, reshape(b, streams, {shape_of(b, b.in(0))})));
}

// A gate for each branch, or for each of its features.
Value* gates_of(Builder& b, size_t input, Value* streams) {
  Value* gates = real(b, b.in(input));
  return rank_of(gates) == rank_of(streams) ? gates : unflatten(b, gates, length(b, streams, -2));
}

// The branches may share a scale, or have none.
Value* normalize_branches(Builder& b, Value* x, Value* scale) {
  Value* width = length(b, x, -1);
  Value* y = b.op("RMSNormalization", {x, filled(b, b.scalar(1, x), {width})},
                  {{"epsilon", b.attributes.real("epsilon", 1e-5F)}});
  return scale != nullptr ? b.op("Mul", {y, reshape(b, real(b, scale), {-1, width})}) : y;
}

void expand_branchwise_norm(Builder& b) {
  replace_streams(b, normalize_branches(b, streams_of(b), b.in(1)));
}

void expand_pre_mix(Builder& b) {
  Value* streams = streams_of(b);
  Value* sum = sum_along(b, b.op("Mul", {streams, gates_of(b, 1, streams)}), -2);
  b.replace(narrow(b, times(b, sum, b.attributes.real("reduction_scale", 1))));
}

void expand_post_mix(Builder& b) {
  Value* streams = streams_of(b);
  Value* added = b.op("Mul", {gates_of(b, 2, streams), unsqueeze(b, real(b, b.in(1)), {-2})});
  if (b.in(3) != nullptr) {
    streams =
        b.op("com.microsoft.FusedMatMul", {real(b, b.in(3)), streams}, {{"transA", int64_t{1}}});
  }
  replace_streams(b, plus(b, streams, added));
}

void expand_scaled_silu(Builder& b) {
  Value* x = real(b, b.in(0));
  Value* scale = b.in(1) != nullptr ? reshape(b, real(b, b.in(1)), {})
                                    : b.scalar(b.attributes.real("alpha", 1), x);
  b.replace(b.op("Swish", {narrow(b, b.op("Mul", {x, scale}))}));
}

void expand_engram_gate(Builder& b) {
  expect_rank(b.in(0), 4, "key");
  expect_rank(b.in(1), 4, "query");
  expect_rank(b.in(2), 3, "value");
  Value* products = b.op("Mul", {normalize_branches(b, real(b, b.in(0)), b.in(3)),
                                 normalize_branches(b, real(b, b.in(1)), b.in(4))});
  Value* dot = b.op("Div", {b.op("ReduceSum", {products, b.ints({-1})}),
                            b.op("Sqrt", {real(b, length(b, products, -1))})});
  Value* root = b.op("Sqrt", {b.op("Max", {b.op("Abs", {dot}), b.scalar(1e-6, dot)})});
  Value* gate = b.op("Sigmoid", {b.op("Mul", {b.op("Sign", {dot}), root})});
  Value* y = b.op("Mul", {gate, unsqueeze(b, real(b, b.in(2)), {2})});
  require(b.in(5) != nullptr || b.node.outputs.size() == 1,
          "its output gated_value_normed needs conv_norm_scale");
  b.replace({narrow(b, y), narrow(b, normalize_branches(b, y, b.in(5)))});
}

void expand_ngram_hashes(Builder& b) {
  enum Input : uint8_t { Ids, Multipliers, Vocabularies, Past, Offsets, End, Segments };
  constexpr int64_t kLongest = 64;
  const int64_t longest = b.attributes.get<int64_t>("max_ngram_size");
  require(longest >= 2 && longest <= kLongest, "its max_ngram_size must be from 2 to ", kLongest);
  const int64_t reach = longest - 1;
  const int64_t heads = count_attribute(b, "n_head_per_ngram");
  expect_rank(b.in(Ids), 2, "input_ids");
  expect_rank(b.in(Multipliers), 1, "multipliers");
  Value* batch = length(b, b.in(Ids), 0);
  Value* count = length(b, b.in(Ids), 1);
  Value* pad = b.constant(Tensor::scalar(b.attributes.get<int64_t>("pad_id")));
  Value* absent = b.in(End) != nullptr ? reshape(b, b.in(End), {}) : narrow(b, pad);
  Value* past = b.in(Past) != nullptr ? reshape(b, b.in(Past), {batch, reach})
                                      : filled(b, absent, {batch, b.ints({reach})});
  Value* history = concat(b, {past, b.in(Ids)}, 1);
  const auto term = [&](Value* ids, int64_t shift) {
    return b.op("Mul", {ids, gather(b, b.in(Multipliers), b.ints({shift}), 0)});
  };

  Value* mix = term(b.in(Ids), 0);
  Value* cut_off =
      nullptr;  // by the end of a sequence or a segment, at this shift or a shorter one
  const auto cut = [&](Value* where) {
    cut_off = cut_off != nullptr ? b.op("Or", {cut_off, where}) : where;
  };
  Values mixes;
  for (int64_t shift = 1; shift <= reach; ++shift) {
    Value* ids = slice(b, history, 1, reach - shift, compute(b, "Add", count, reach - shift));
    if (b.in(End) != nullptr && b.attributes.flag("reset_on_eos"))
      cut(b.op("Equal", {ids, absent}));
    if (Value* segments = b.in(Segments)) {
      Value* earlier = compute(b, "Max", compute(b, "Sub", count_up(b, count), shift), 0);
      cut(b.op("Not", {b.op("Equal", {gather(b, segments, earlier, 1), segments})}));
    }
    if (cut_off != nullptr) ids = b.op("Where", {cut_off, absent, ids});
    mix = b.op("BitwiseXor", {mix, term(ids, shift)});
    mixes.push_back(unsqueeze(b, mix, {1, 2}));
  }
  Value* sizes = reshape(b, b.in(Vocabularies), {reach, heads, 1});
  sizes = b.op("Max", {sizes, b.scalar(0, sizes)});  // so that Mod refuses a negative one too
  // With the few heads further out, Mod runs along whole sequences.
  Value* hashes = transpose(b, b.op("Mod", {concat(b, mixes, 1), sizes}), {0, 3, 1, 2});
  b.replace({plus(b, reshape(b, hashes, {batch, count, reach * heads}), b.in(Offsets)),
             slice(b, history, 1, count, INT64_MAX)});
}

// Chooses the best groups of experts, and then the best experts among them.
void expand_group_router(Builder& b) {
  const auto setting = [&](std::string_view name, int64_t fallback) {
    return b.attributes.has(name) ? count_attribute(b, name) : fallback;
  };
  const auto best = [&](Value* x, Size count) { return b.op("TopK", {x, count.in(b)}, {}, 2); };
  const auto keep = [&](Value* x, Value* indices, double others) {
    const Attributes along{{"axis", int64_t{1}}};
    return b.op("ScatterElements",
                {filled(b, b.scalar(others, x), {shape_of(b, x)}), indices,
                 b.op("GatherElements", {x, indices}, along)},
                along);
  };
  Value* logits = b.op("Flatten", {real(b, b.in(0))}, {{"axis", int64_t{-1}}});
  if (b.in(2) != nullptr) logits = b.op("MatMul", {logits, transpose(b, real(b, b.in(2)), {1, 0})});
  expect_rank(b.in(1), 1, "expert_bias");
  logits = reshape(b, logits, {length(b, logits, 0), length(b, b.in(1), 0)});
  Value* weights = b.op("Sigmoid", {logits});
  Value* scores = plus(b, weights, b.in(1));

  Value* groups = unflatten(b, scores, setting("n_group", 1));
  Value* leaders =
      best(groups, compute(b, "Min", length(b, groups, 2), setting("group_topk", 2)))[0];
  Value* chosen = best(sum_along(b, leaders, 2), setting("topk_group", 1))[1];
  Value* members = b.op("Expand", {unsqueeze(b, chosen, {2}), length(b, groups, 2)});
  Value* eligible = b.op("Flatten", {keep(groups, members, -INFINITY)});
  const int64_t experts = count_attribute(b, "top_k");
  if (const Tensor& all = length(b, groups, 2)->constant()) {
    const int64_t offered = checked_multiply(all.to_int(), setting("topk_group", 1));
    require(experts <= offered, "its top_k is ", experts, ", but the chosen groups have ", offered,
            " experts");
  }
  Value* logs = b.op("Log", {b.op("Max", {weights, b.scalar(1e-20, weights)})});
  Value* routed =
      keep(logs, best(eligible, experts)[1], b.attributes.real("router_sentinel", -10000));
  b.replace({narrow(b, routed), scores, weights});
}

// MultiHeadAttention with its inputs in another order, and perhaps with beams.
void expand_decoder_attention(Builder& b) {
  enum Input : uint8_t { Q, K, V, Mask, Added, PastK, PastV, Filled, Beams, Sources, Bias };
  Values x{b.in(Q), b.in(K), b.in(V)};
  if (x[K] == nullptr && x[V] == nullptr)
    x = b.op("Split", {x[Q]}, {{"axis", int64_t{2}}, {"num_outputs", int64_t{3}}}, 3);
  const auto attend = [&](Value* keys, Value* values, Value* past_length) {
    return b.op("com.microsoft.MultiHeadAttention",
                {x[Q], x[K], x[V], b.in(Bias), b.in(Mask), b.in(Added), keys, values, past_length},
                b.attributes, std::max<size_t>(b.node.outputs.size(), 3));
  };
  const bool shares = b.in(PastK) != nullptr && b.attributes.flag("past_present_share_buffer");
  require(!shares || b.in(Filled) != nullptr,
          "past_present_share_buffer needs the input past_sequence_length");
  Values results = attend(b.in(PastK), b.in(PastV), shares ? b.in(Filled) : nullptr);
  if (!shares || b.in(Sources) == nullptr) return b.replace(results);

  // Each position of the past is read from the beam that wrote it. The caches stay in their order.
  const auto size = [&](Input input) { return reshape(b, b.cast(b.in(input), DType::Int64), {1}); };
  expect_rank(b.in(Sources), 3, "cache_indirection");
  Value* count = size(Filled);
  Value* rows = length(b, x[Q], 0);
  Value* beams = b.in(Beams) != nullptr ? size(Beams) : b.ints({1});
  Value* firsts = compute(b, "Mul", compute(b, "Div", count_up(b, rows), beams), beams);
  Value* sources = b.cast(slice(b, b.in(Sources), 2, 0, count), DType::Int64);
  sources = plus(b, reshape(b, sources, {rows, 1, count, 1}), unsqueeze(b, firsts, {1, 2, 3}));
  const auto followed = [&](Input cache) {
    Value* past = slice(b, b.in(cache), 2, 0, count);
    return b.op("GatherElements", {past, filled(b, sources, {shape_of(b, past)})});
  };
  Values attended = attend(followed(PastK), followed(PastV), nullptr);
  std::copy_n(results.begin() + 1, 2, attended.begin() + 1);
  b.replace(attended);
}

// Block masks in compressed rows as [layouts, blocks + 1, blocks]. The extra row takes the padding.
Value* dense_layouts(Builder& b, Value* starts, Value* columns) {
  expect_rank(starts, 2, "block_row_indices");
  expect_rank(columns, 2, "block_col_indices");
  Value* layouts = length(b, starts, 0);
  Value* entries = length(b, columns, 1);
  Value* ends = b.cast(slice(b, starts, 1, 1, INT64_MAX), DType::Int64);
  // An entry's row is the number of rows that have ended by then.
  Value* ended = b.op("ScatterElements",
                      {filled(b, b.ints({0}), {layouts, compute(b, "Add", entries, 1)}), ends,
                       filled(b, b.ints({1}), {shape_of(b, ends)})},
                      {{"axis", int64_t{1}}, {"reduction", std::string("add")}});
  Value* rows = b.op("CumSum", {slice(b, ended, 1, 0, entries), b.scalar(1, ended)});
  Values places{filled(b, unsqueeze(b, count_up(b, layouts), {1}), {layouts, entries}), rows,
                b.cast(columns, DType::Int64)};
  for (Value*& place : places) place = unsqueeze(b, place, {2});
  const auto all = [&](bool value, Values sizes) {
    return filled(b, b.constant(Tensor::scalar(value)), std::move(sizes));
  };
  return b.op("ScatterND", {all(false, {shape_of(b, starts), length(b, ends, 1)}),
                            concat(b, places, 2), all(true, {layouts, entries})});
}

// GroupQueryAttention with a bias that hides the blocks that are left out.
void expand_sparse_attention(Builder& b) {
  enum Input : uint8_t { Q, K, V, PastK, PastV, Starts, Columns, Total, Lengths, Cos, Sin };
  Value* layouts = dense_layouts(b, b.in(Starts), b.in(Columns));
  const auto blocks_of = [&](Value* positions) {
    return compute(b, "Div", positions, count_attribute(b, "sparse_block_size"));
  };
  Value* queries = length(b, b.in(Q), 1);
  Value* lengths = b.cast(b.in(Lengths), DType::Int64);
  Value* past = reshape(b, compute(b, "Max", compute(b, "Sub", lengths, queries), 0),
                        {length(b, b.in(Q), 0), 1});
  Value* seen = gather(b, layouts, blocks_of(plus(b, past, count_up(b, queries))), 1);
  Value* heads = count_up(b, count_attribute(b, "num_heads"));
  seen = gather(b, transpose(b, seen, {1, 0, 2, 3}),
                compute(b, "Mod", heads, length(b, layouts, 0)), 1);
  Value* bias = b.op("Where", {seen, b.scalar(0, b.in(Q)), b.scalar(-INFINITY, b.in(Q))});
  bias = gather(b, bias, blocks_of(count_up(b, b.cast(b.in(Total), DType::Int64))), 3);
  b.replace(b.op("com.microsoft.GroupQueryAttention",
                 {b.in(Q), b.in(K), b.in(V), b.in(PastK), b.in(PastV),
                  compute(b, "Sub", lengths, 1), b.in(Total), b.in(Cos), b.in(Sin), nullptr, bias},
                 b.attributes, 3));
}

constexpr Op layer(std::string_view name, Arity inputs, size_t outputs, void (*expand)(Builder&),
                   int types = Floats) {
  return {
      .name = name, .inputs = inputs, .outputs = {1, outputs}, .types = types, .expand = expand};
}

const Operators registered{
    layer("com.microsoft.BranchwiseRMSNorm", {1, 2}, 1, expand_branchwise_norm),
    layer("com.microsoft.HyperConnectionPreMix", {2}, 1, expand_pre_mix),
    layer("com.microsoft.HyperConnectionPostMix", {3, 4}, 1, expand_post_mix),
    layer("com.microsoft.ScaledSiLU", {1, 2}, 1, expand_scaled_silu),
    layer("com.microsoft.EngramGate", {5, 6}, 2, expand_engram_gate),
    layer("com.microsoft.NGramHashMapping", {3, 7}, 2, expand_ngram_hashes, Signed),
    layer("com.microsoft.MoEGroupRouter", {2, 3}, 3, expand_group_router),
    layer("com.microsoft.DecoderMaskedMultiHeadAttention", {1, 11}, 4, expand_decoder_attention),
    layer("com.microsoft.SparseAttention", {1, 11}, 3, expand_sparse_attention),
};

}  // namespace
}  // namespace graphkiln
