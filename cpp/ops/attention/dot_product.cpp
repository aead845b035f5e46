#include "ops/attention/dot_product.h"

#include <cmath>
#include <numeric>

#include "ops/core/inference.h"
#include "ops/support/broadcast.h"

namespace graphkiln::heads {

using namespace helpers;

namespace {

using Stage = Options::Stage;

bool shares_heads(const Dim& all, const Dim& shared) {
  require(shared != 0 && !differ(all / shared * shared, all), "it cannot share ", shared,
          " key heads among ", all, " query heads");
  return all != shared;
}

// Heads that share their keys and values get an axis of their own, along which those broadcast.
class Grouping {
 public:
  Grouping(Builder& b, Value* q, Value* k, bool grouped) : b_(b) {
    if (!grouped) return;
    heads_ = length(b, q, 1);
    shared_ = length(b, k, 1);
    grouped_ = shares_heads(Builder::shape(q)[1], Builder::shape(k)[1]);
  }

  // For a value with all heads, or with one that stands for all.
  Value* group(Value* x) const {
    if (!grouped_ || rank_of(x) <= 2) return x;
    Value* heads = length(b_, x, -3);
    Value* outer = compute(b_, "Min", heads, shared_);
    return reshape(b_, x,
                   {rank_of(x) > 3 ? Size(length(b_, x, 0)) : 1, outer,
                    compute(b_, "Div", heads, outer), length(b_, x, -2), length(b_, x, -1)});
  }
  Value* share(Value* x) const { return grouped_ ? unsqueeze(b_, x, {2}) : x; }
  Value* ungroup(Value* x) const {
    if (!grouped_) return x;
    return reshape(b_, x, {length(b_, x, 0), heads_, length(b_, x, 3), length(b_, x, 4)});
  }

 private:
  Builder& b_;
  Value *heads_ = nullptr, *shared_ = nullptr;
  bool grouped_ = false;
};

Value* scaled_scores(Builder& b, Value* q, Value* keys, std::optional<float> given) {
  Value* scale = b.constant(Tensor::scalar(given.value_or(1)));
  if (!given) {
    Value* size = b.cast(reshape(b, length(b, q, -1), {}), DType::Float32);
    scale = b.op("Div", {scale, b.op("Sqrt", {size})});
  }
  return b.op("Mul", {b.op("MatMul", {q, keys}), b.cast(scale, q->fact.dtype)});
}

// Whether an additive mask leaves a query no key at all.
Value* hidden_rows(Builder& b, Value* bias) {
  if (rank_of(bias) > 0) bias = b.op("ReduceMax", {bias, b.ints({-1})});
  return b.op("Equal", {bias, b.scalar(-HUGE_VAL, bias)});
}

Value* softmax_with_sink(Builder& b, Value* scores, Value* sink) {
  Value* rows = b.op("Shape", {scores}, {{"end", int64_t{-1}}});
  Value* column = b.op("Expand", {sink, concat(b, {rows, b.ints({1})}, 0)});
  return slice(b, b.op("Softmax", {concat(b, {scores, column}, -1)}), -1, 0, length(b, scores, -1));
}

Value* swap_last_axes(Builder& b, Value* x) {
  Ints axes(rank_of(x));
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes.back(), axes[axes.size() - 2]);
  return transpose(b, x, axes);
}

// The bias, and minus infinity for the keys that a query does not see.
Value* full_bias(Builder& b, Value* q, Value* k, const Options& options) {
  Mask mask(b, q, k, options.past);
  mask.allow_first(options.lengths);
  mask.reach_back(options.left_window);
  mask.reach_ahead(options.right_window);
  return mask.additive(-HUGE_VAL, options.bias);
}

// In standard operators, and in the type of `q`.
Result decomposition(Builder& b, Value* q, Value* k, Value* v, const Options& options) {
  const auto wide = [&](Value* x) { return b.cast(x, q->fact.dtype); };
  const Grouping grouping(b, q, k, options.grouped);
  Value* reported = nullptr;
  const auto pass = [&](Stage stage, Value* scores) {
    if (stage == options.report) reported = grouping.ungroup(scores);
    return scores;
  };

  Value* keys = swap_last_axes(b, grouping.share(wide(k)));
  Value* scores = pass(Stage::Scaled, scaled_scores(b, grouping.group(q), keys, options.scale));
  if (options.softcap > 0) {
    Value* cap = b.scalar(options.softcap, q);
    scores = b.op("Mul", {b.op("Tanh", {b.op("Div", {scores, cap})}), cap});
  }
  pass(Stage::Capped, scores);
  Value* bias = full_bias(b, q, k, options);
  if (bias != nullptr) {
    Value* term = grouping.group(bias);
    scores = b.op("Add", {scores, term});
    if (options.fill) {
      Value* replaces = b.op("LessOrEqual", {term, b.scalar(*options.fill, term)});
      scores = b.op("Where", {replaces, term, scores});
    }
  }
  if (options.lengths != nullptr) {
    // A cache may hold anything beyond its length, and adding a bias would not stop a NaN.
    Value* lengths = unsqueeze(b, options.lengths, {1, 2, 3});
    Value* valid = b.op("Less", {count_up(b, length(b, k, -2)), lengths});
    scores = b.op("Where", {grouping.group(valid), scores, b.scalar(-HUGE_VAL, scores)});
    v = b.op("Where", {swap_last_axes(b, valid), wide(v), b.scalar(0, q)});
  }
  pass(Stage::Biased, scores);

  if (options.softmax_type != DType::Undefined) scores = b.cast(scores, options.softmax_type);
  Value* weights =
      options.sink != nullptr
          ? softmax_with_sink(b, scores, grouping.group(reshape(b, options.sink, {-1, 1, 1})))
          : b.op("Softmax", {scores});
  if (options.zero_for_nan)
    weights = b.op("Where", {b.op("IsNaN", {weights}), b.scalar(0, weights), weights});
  weights = pass(Stage::Normalized, wide(weights));
  Value* output = grouping.ungroup(b.op("MatMul", {weights, grouping.share(wide(v))}));
  if (options.zero_hidden_rows && bias != nullptr) {
    // The mask tells which rows are hidden. The weights cannot, since any NaN may reach them.
    Value* hidden = hidden_rows(b, b.cast(bias, scores->fact.dtype));
    const auto cleared = [&](Value* x) { return b.op("Where", {hidden, b.scalar(0, x), x}); };
    output = cleared(output);
    if (options.report == Stage::Normalized) reported = cleared(reported);
  }
  return {output, reported};
}

void decompose(Builder& b) {
  Options options = Options::of(b.node);
  if (options.bias != nullptr) options.bias = b.cast(options.bias, DType::Float32);
  Value* q = b.cast(b.in(Query), DType::Float32);
  Value* output = decomposition(b, q, b.in(Key), b.in(Val), options).output;
  b.replace(b.cast(output, b.in(Query)->fact.dtype));
}

bool is_stored_type(DType dtype) {
  return dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16;
}

void check_types(Inference& rule) {
  for (size_t i = 0; i < rule.input_count(); ++i) {
    if (!rule.has(i)) continue;
    const DType dtype = rule.dtype(i);
    const bool fits = i <= Val                    ? is_stored_type(dtype)
                      : i == Bias                 ? dtype == rule.dtype(Query)
                      : i == Past || i == Lengths ? dtype == DType::Int64
                                                  : dtype == DType::Float32;
    require(fits || dtype == DType::Undefined, "its input ", i, " cannot have type ", dtype);
  }
}

// The shape of an operand, with its last two sizes as they broadcast into the result's.
Dims with_last_two(Dims shape, const Dim& rows, const Dim& columns) {
  shape.resize(shape.size() - 2);
  shape.insert(shape.end(), {rows, columns});
  return shape;
}

void infer(Inference& rule) {
  const Options options = Options::of(rule.node);
  check_types(rule);
  const bool has_heads = options.grouped || rule.has(Past) || rule.has(Lengths) || rule.has(Sink);
  for (const Operand operand : {Query, Key, Val}) {
    require(has_heads ? rule.rank(operand) == 4 : rule.rank(operand) >= 2, "its input ",
            int{operand}, " cannot have shape ", rule.shape(operand));
  }
  const Dims& q = rule.shape(Query);
  Dims k = rule.shape(Key);
  Dims v = rule.shape(Val);
  unify(q.back(), k.back(), "the widths of queries and keys");
  if (options.grouped) {
    shares_heads(q[1], unify(k[1], v[1], "the numbers of key and value heads"));
    k[1] = v[1] = q[1];
  }
  Dims bias = rule.has(Bias) ? rule.shape(Bias) : Dims{};
  require(!has_heads || bias.size() <= 4, "its mask has more than 4 axes");
  const Dim masked = bias.empty() ? 1 : std::exchange(bias.back(), 1);
  Dims shape = broadcast(with_last_two(q, q[q.size() - 2], 1), with_last_two(k, 1, 1));
  shape = broadcast(broadcast(shape, bias), with_last_two(v, 1, v.back()));
  if (options.grouped) unify(shape[1], q[1], "the heads of its mask and queries");
  for (const Operand operand : {Past, Lengths, Sink}) {
    if (!rule.has(operand)) continue;
    expect_broadcasts_to(rule.shape(operand, 1), {shape[operand == Sink ? 1 : 0]},
                         operand == Sink ? "sink" : "sequence lengths");
  }
  // An empty batch may count its keys in any way: see optimizer/fusion/attention.cpp.
  if (shape[0] != 0) {
    const auto keys = broadcast(k[k.size() - 2], masked);
    require(keys.has_value(), "its mask is for ", masked, " keys, but it has ", k[k.size() - 2]);
    unify(*keys, v[v.size() - 2], "the numbers of keys and values");
  }
  rule.set_shape(std::move(shape));
}

const Operators registered{
    {.name = kAttention, .inputs = {3, 7}, .types = Floats, .infer = infer, .decompose = decompose},
};

}  // namespace

Options Options::of(const Node& attention) {
  const Attributes& given = attention.attributes;
  const auto real = [&](std::string_view name) {
    return given.has(name) ? std::optional(given.get<float>(name)) : std::nullopt;
  };
  return {.bias = attention.input(Bias),
          .fill = real("fill"),
          .past = attention.input(Past),
          .lengths = attention.input(Lengths),
          .left_window = given.integer("left_window", -1),
          .right_window = given.integer("right_window", -1),
          .zero_hidden_rows = given.flag("zero_hidden_rows"),
          .zero_for_nan = given.flag("zero_for_nan"),
          .grouped = given.flag("grouped"),
          .scale = real("scale"),
          .softcap = given.real("softcap", 0),
          .sink = attention.input(Sink)};
}

Result attend(Builder& b, Value* q, Value* k, Value* v, const Options& given) {
  if (given.grouped) {
    expect_rank(q, 4, "query");
    expect_rank(k, 4, "key");
    expect_rank(v, 4, "value");
  }
  // Scores may overflow 16 bits.
  const DType dtype = q->fact.dtype;
  const DType wide = widened(dtype);
  q = b.cast(q, wide);
  Options options = given;
  if (options.bias != nullptr) {
    require(!given.grouped || rank_of(options.bias) <= 4, "its mask has more than 4 axes");
    options.bias = b.cast(options.bias, wide);
  }
  if (options.sink != nullptr) options.sink = reshape(b, b.cast(options.sink, wide), {-1});
  for (Value** counts : {&options.past, &options.lengths}) {
    if (*counts != nullptr) *counts = b.cast(*counts, DType::Int64);
  }
  const bool is_spelt = wide != DType::Float32 ||
                        (options.softmax_type != DType::Undefined && options.softmax_type != wide);
  Value* scores = nullptr;
  // The result does not come from the scores, which cost nothing then if nothing reads them.
  if (is_spelt || options.report != Stage::None) {
    const Result spelt = decomposition(b, q, k, v, options);
    if (spelt.scores != nullptr) scores = b.cast(spelt.scores, dtype);
    if (is_spelt) return {b.cast(spelt.output, dtype), scores};
  }
  // The decomposition needs the ranks.
  for (Value** x : {&q, &k, &v}) {
    rank_of(*x);
    if (!is_stored_type((*x)->fact.dtype)) *x = b.cast(*x, wide);
  }
  Attributes attributes{{"left_window", options.left_window},
                        {"right_window", options.right_window},
                        {"zero_hidden_rows", int64_t{options.zero_hidden_rows}},
                        {"zero_for_nan", int64_t{options.zero_for_nan}},
                        {"grouped", int64_t{options.grouped}},
                        {"softcap", options.softcap}};
  if (options.fill) attributes.set("fill", *options.fill);
  if (options.scale) attributes.set("scale", *options.scale);
  Value* output = b.op(std::string(kAttention),
                       {q, k, v, options.bias, options.past, options.lengths, options.sink},
                       std::move(attributes));
  return {b.cast(output, dtype), scores};
}

std::optional<float> nonzero_scale(const Builder& b) {
  const float scale = b.attributes.real("scale", 0);
  return scale != 0 ? std::optional(scale) : std::nullopt;
}

}  // namespace graphkiln::heads
