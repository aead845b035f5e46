#include "ops/attention/heads.h"

#include <algorithm>

namespace graphkiln::heads {

using namespace helpers;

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

Value* Mask::keys() const { return count_up(b_, length(b_, k_, -2)); }

Value* Mask::queries(int64_t shift) const {
  Value* positions = unsqueeze(b_, count_up(b_, length(b_, q_, -2)), {1});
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

Value* positions_from(Builder& b, Value* x, Value* first) {
  return compute(b, "Add", reshape(b, first, {-1, 1}), count_up(b, length(b, x, 2)));
}

Value* rotate_at(Builder& b, Value* x, Value* positions, Value* cos, Value* sin, bool interleaved) {
  expect_rank(cos, 2, "cos_cache");
  expect_rank(sin, 2, "sin_cache");
  return rotate(b, x, b.op("Gather", {cos, positions}), b.op("Gather", {sin, positions}),
                compute(b, "Mul", length(b, cos, 1), 2), interleaved);
}

}  // namespace graphkiln::heads
