// Operators whose data decides how many elements they keep.

#include <algorithm>

#include "base/tensor/convert.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/indexing.h"

#include "base/system/cancellation.h"
#include "ops/tensor/distinct.h"

namespace graphkiln {
namespace {

// Without an axis, these operators work on the flattened input.
void set_selected_shape(Inference& rule, const Dim& count) {
  if (!rule.attributes.has("axis")) return rule.set_shape({count});
  Dims shape = rule.shape(0);
  shape[rule.axis(0)] = count;
  rule.set_shape(std::move(shape));
}

AxisSplit selection_axis(const Call& call) {
  if (call.attributes.has("axis")) return {call.in(0).shape, call.axis(0)};
  return {Shape{call.in(0).count()}, 0};
}

void select(Call& call, const Ints& picks) {
  Shape shape{std::ssize(picks)};
  if (call.attributes.has("axis")) {
    shape = call.in(0).shape;
    shape[call.axis(0)] = std::ssize(picks);
  }
  take(call.in(0), selection_axis(call), picks, call.allocate(0, shape));
}

Ints places_of_nonzeros(const Tensor& x) {
  Ints places;
  const auto collect = [&]<class T>(std::span<T> values) {
    int64_t count = 0;
    cancellable_for(std::ssize(values), [&](int64_t i) { count += values[i] != T{}; });
    places.reserve(count);
    cancellable_for(std::ssize(values), [&](int64_t i) {
      if (values[i] != T{}) places.push_back(i);
    });
  };
  if (x.dtype == DType::String) {
    collect(x.span<std::string>());
  } else {
    collect(converted(x, DType::Bool).span<bool>());
  }
  return places;
}

void infer_compress(Inference& rule) {
  rule.expect(1, Bools);
  set_selected_shape(rule, Dim::unknown());
}

void compress(Call& call) {
  const Ints picks = places_of_nonzeros(call.in(1));
  if (!picks.empty()) checked_index(picks.back(), selection_axis(call).length);
  select(call, picks);
}

void infer_non_zero(Inference& rule) {
  rule.set_type(0, DType::Int64);
  rule.set_shape(unknown_dims(2));
  rule.set_shape({std::ssize(rule.shape(0)), Dim::unknown()});
}

void non_zero(Call& call) {
  const Shape& shape = call.in(0).shape;
  Ints places = places_of_nonzeros(call.in(0));
  const int64_t count = std::ssize(places);
  auto* y = call.allocate(0, {std::ssize(shape), count}).as<int64_t>();
  for (size_t axis = shape.size(); axis-- > 0;) {
    cancellable_for(count, [&](int64_t i) {
      y[axis * count + i] = places[i] % shape[axis];
      places[i] /= shape[axis];
    });
  }
}

void infer_unique(Inference& rule) {
  const Dim count = Dim::unknown();
  for (const size_t output : {1, 2, 3}) {
    rule.set_type(output, DType::Int64);
    rule.set_shape(output, {output == 2 ? Dim::unknown() : count});
  }
  set_selected_shape(rule, count);
  const Dims& shape = rule.shape(0);
  rule.set_shape(2, {rule.attributes.has("axis") ? shape[rule.axis(0)] : product(shape)});
}

void put_in_order_of_occurrence(Distinct& distinct) {
  const int64_t count = std::ssize(distinct.groups);
  std::vector<Keyed> firsts;
  firsts.reserve(count);
  cancellable_for(count, [&](int64_t i) {
    firsts.push_back({sort_key(distinct.first_of(distinct.groups[i])), i});
  });
  sort_by_key(firsts);
  std::vector<Distinct::Group> groups;
  groups.reserve(count);
  cancellable_for(count, [&](int64_t i) { groups.push_back(distinct.groups[firsts[i].index]); });
  distinct.groups = std::move(groups);
}

void unique(Call& call) {
  Distinct distinct = distinct_slices(call.in(0), selection_axis(call));
  if (!call.attributes.flag("sorted", true)) put_in_order_of_occurrence(distinct);
  const int64_t count = std::ssize(distinct.groups);
  Ints firsts = cancellable_vector<int64_t>(count);
  cancellable_for(count, [&](int64_t i) { firsts[i] = distinct.first_of(distinct.groups[i]); });
  select(call, firsts);
  const auto list = [&](size_t output, int64_t length) {
    return call.allocate(output, {length}).as<int64_t>();
  };
  if (call.output_count() > 1) cancellable_copy(firsts.data(), count, list(1, count));
  if (call.output_count() > 2) distinct.number(list(2, std::ssize(distinct.order)));
  if (call.output_count() > 3)
    cancellable_for(count,
                    [&, to = list(3, count)](int64_t i) { to[i] = distinct.groups[i].count; });
}

const Operators registered{
    {.name = "Compress", .inputs = {2}, .infer = infer_compress, .kernel = compress},
    {.name = "NonZero", .infer = infer_non_zero, .kernel = non_zero},
    {.name = "Unique", .outputs = {1, 4}, .infer = infer_unique, .kernel = unique},
};

}  // namespace
}  // namespace graphkiln
