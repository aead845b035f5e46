#include "ops/attention/heads.h"

#include <algorithm>
#include <cmath>

namespace graphkiln::heads {

using namespace helpers;

namespace {

// Heads that share their keys and values get an axis of their own, along which those broadcast.
class Grouping {
 public:
  Grouping(Builder& b, Value* q, Value* k)
      : b_(b), heads_(length(b, q, 1)), shared_(length(b, k, 1)) {
    const Dim& all = Builder::shape(q)[1];
    const Dim& shared = Builder::shape(k)[1];
    require(shared != 0 && !differ(all / shared * shared, all), "it cannot share ", shared,
            " key heads among ", all, " query heads");
    grouped_ = all != shared;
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
  Value *heads_, *shared_;
  bool grouped_;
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

}  // namespace

Value* split(Builder& b, Value* x, Size heads) {
  expect_rank(x, 3, "input");
  Value* size = compute(b, "Div", length(b, x, 2), heads);
  return transpose(b, reshape(b, x, {length(b, x, 0), length(b, x, 1), heads, size}), {0, 2, 1, 3});
}

Value* merge(Builder& b, Value* x) {
  Value* hidden = compute(b, "Mul", length(b, x, 1), length(b, x, 3));
  return reshape(b, transpose(b, x, {0, 2, 1, 3}), {length(b, x, 0), length(b, x, 2), hidden});
}

Value* Mask::per_entry(Value* numbers) const {
  return reshape(b_, b_.cast(numbers, DType::Int64), {length(b_, numbers, 0), 1, 1, 1});
}

Value* Mask::keys() const { return count_up(b_, length(b_, k_, 2)); }

Value* Mask::queries(int64_t shift) const {
  Value* positions = unsqueeze(b_, count_up(b_, length(b_, q_, 2)), {1});
  if (past_ != nullptr) positions = compute(b_, "Add", positions, per_entry(past_));
  // No sequence is this long, and the bound keeps the sum from overflowing.
  constexpr int64_t far = int64_t{1} << 60;
  return shift == 0 ? positions : compute(b_, "Add", positions, std::clamp(shift, -far, far));
}

void Mask::allow(Value* condition) {
  if (condition == nullptr) return;
  condition = b_.cast(condition, DType::Bool);
  allowed_ = allowed_ != nullptr ? b_.op("And", {allowed_, condition}) : condition;
}

void Mask::allow_first(Value* counts) {
  if (counts != nullptr) allow(b_.op("Less", {keys(), per_entry(counts)}));
}

void Mask::allow_from(Value* starts) {
  if (starts != nullptr) allow(b_.op("GreaterOrEqual", {keys(), per_entry(starts)}));
}

void Mask::reach_back(int64_t reach) {
  if (reach >= 0) allow(b_.op("GreaterOrEqual", {keys(), queries(-reach)}));
}

void Mask::reach_ahead(int64_t reach) {
  if (reach >= 0) allow(b_.op("LessOrEqual", {keys(), queries(reach)}));
}

Value* Mask::additive(double hidden, Value* bias) const {
  if (allowed_ == nullptr) return bias;
  return plus(b_, b_.op("Where", {allowed_, b_.scalar(0, q_), b_.scalar(hidden, q_)}), bias);
}

Result attend(Builder& b, Value* q, Value* k, Value* v, const Options& options) {
  using Stage = Options::Stage;
  expect_rank(q, 4, "query");
  expect_rank(k, 4, "key");
  expect_rank(v, 4, "value");
  const DType dtype = q->fact.dtype;
  // Scores may overflow 16 bits, and the tuned kernel wants 32.
  const auto wide = [&](Value* x) { return b.cast(x, widened(dtype)); };
  q = wide(q);
  const Grouping grouping(b, q, k);
  Value* reported = nullptr;
  const auto pass = [&](Stage stage, Value* scores) {
    if (stage == options.report) reported = b.cast(grouping.ungroup(scores), dtype);
    return scores;
  };

  Value* keys = grouping.share(transpose(b, wide(k), {0, 1, 3, 2}));
  Value* scores = pass(Stage::Scaled, scaled_scores(b, grouping.group(q), keys, options.scale));
  if (options.softcap > 0) {
    Value* cap = b.scalar(options.softcap, q);
    scores = b.op("Mul", {b.op("Tanh", {b.op("Div", {scores, cap})}), cap});
  }
  pass(Stage::Capped, scores);
  if (options.bias != nullptr) {
    require(rank_of(options.bias) <= 4, "its mask has more than 4 axes");
    scores = b.op("Add", {scores, grouping.group(wide(options.bias))});
  }
  pass(Stage::Biased, scores);

  if (options.softmax_type != DType::Undefined) scores = b.cast(scores, options.softmax_type);
  Value* weights =
      options.sink != nullptr
          ? softmax_with_sink(b, scores, grouping.group(reshape(b, wide(options.sink), {-1, 1, 1})))
          : b.op("Softmax", {scores});
  weights = pass(Stage::Normalized, wide(weights));
  Value* output = grouping.ungroup(b.op("MatMul", {weights, grouping.share(wide(v))}));
  if (options.may_hide_rows) {
    // The mask tells which rows are hidden. The weights cannot, since any NaN may reach them.
    Value* hidden = hidden_rows(b, b.cast(options.bias, scores->fact.dtype));
    const auto cleared = [&](Value* x) { return b.op("Where", {hidden, b.scalar(0, x), x}); };
    output = cleared(output);
    if (options.report == Stage::Normalized) reported = cleared(reported);
  }
  return {b.cast(output, dtype), reported};
}

Value* rotate(Builder& b, Value* x, Value* cos, Value* sin, Size size, bool interleaved) {
  Value* whole = length(b, x, 3);
  Value* end = size.value == nullptr && size.number == 0 ? whole : size.in(b);
  Value* pairs = compute(b, "Div", end, 2);
  // The reshape checks the number of angles, which might otherwise broadcast.
  for (Value** table : {&cos, &sin}) {
    expect_rank(*table, 3, "table of angles");
    *table = reshape(b, *table, {length(b, *table, 0), 1, length(b, *table, 1), pairs});
  }
  Value* turned = slice(b, x, 3, 0, end);
  Value* first = interleaved ? slice(b, turned, 3, 0, end, 2) : slice(b, turned, 3, 0, pairs);
  Value* second = interleaved ? slice(b, turned, 3, 1, end, 2) : slice(b, turned, 3, pairs, end);
  Values parts{b.op("Sub", {b.op("Mul", {first, cos}), b.op("Mul", {second, sin})}),
               b.op("Add", {b.op("Mul", {second, cos}), b.op("Mul", {first, sin})})};
  if (interleaved) {
    Value* paired = concat(b, {unsqueeze(b, parts[0], {4}), unsqueeze(b, parts[1], {4})}, 4);
    parts = {reshape(b, paired, {b.op("Shape", {x}, {{"end", int64_t{3}}}), end})};
  } else {
    parts = {concat(b, parts, 3)};
  }
  Value* rest = slice(b, x, 3, end, whole);
  if (Builder::shape(rest)[3] != 0) parts.push_back(rest);
  return reshape(b, parts.size() > 1 ? concat(b, parts, 3) : parts[0], {b.op("Shape", {x})});
}

}  // namespace graphkiln::heads
