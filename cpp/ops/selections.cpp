// Operators whose data decides how many elements they keep.

#include <algorithm>
#include <cmath>

#include "base/convert.h"
#include "ops/call.h"
#include "ops/indexing.h"
#include "ops/inference.h"
#include "ops/scratch.h"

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
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (values[i] != T{}) places.push_back(i);
    }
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
  rule.shape(1, 1);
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
    for (int64_t i = 0; i < count; ++i) {
      y[axis * count + i] = places[i] % shape[axis];
      places[i] /= shape[axis];
    }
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

// NaNs equal each other and come last.
template <class T>
bool precedes(const T& a, const T& b) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(b) ? !std::isnan(a) : a < b;
  return a < b;
}

// Orders the slices of `x` by their elements.
std::function<bool(int64_t, int64_t)> slice_order(const Tensor& x, AxisSplit split) {
  if (split.inner == 0) split.outer = 0;  // which may be vast
  std::function<bool(int64_t, int64_t)> order;
  dispatch<float, double, int64_t, uint64_t, bool, std::string>(x.dtype, [&]<class T>() {
    order = [split, data = x.as<T>()](int64_t a, int64_t b) {
      for (int64_t o = 0; o < split.outer; ++o) {
        const T* left = data + (o * split.length + a) * split.inner;
        const T* right = data + (o * split.length + b) * split.inner;
        for (int64_t i = 0; i < split.inner; ++i) {
          if (precedes(left[i], right[i])) return true;
          if (precedes(right[i], left[i])) return false;
        }
      }
      return false;
    };
  });
  return order;
}

void unique(Call& call) {
  const AxisSplit split = selection_axis(call);
  expect_scratch({split.length, 3, sizeof(int64_t)});
  const Tensor keys = converted(call.in(0), widened(call.in(0).dtype));
  const auto less = slice_order(keys, split);
  Ints sorted = first_integers(split.length);
  std::ranges::stable_sort(sorted, std::cref(less));
  Ints firsts;
  Ints first_equal(split.length);
  for (const int64_t slice : sorted) {
    if (firsts.empty() || less(firsts.back(), slice)) firsts.push_back(slice);
    first_equal[slice] = firsts.back();
  }
  if (!call.attributes.flag("sorted", true)) std::ranges::sort(firsts);
  Ints inverse(split.length);
  Ints counts(firsts.size());
  for (int64_t i = 0; i < std::ssize(firsts); ++i) inverse[firsts[i]] = i;
  for (int64_t slice = 0; slice < split.length; ++slice) {
    inverse[slice] = inverse[first_equal[slice]];
    ++counts[inverse[slice]];
  }
  select(call, firsts);
  const std::array lists{&firsts, &inverse, &counts};
  for (size_t i = 1; i < call.output_count(); ++i) call.set(i, Tensor::of(*lists[i - 1]));
}

const Operators registered{
    {.name = "Compress", .inputs = {2}, .infer = infer_compress, .kernel = compress},
    {.name = "NonZero", .infer = infer_non_zero, .kernel = non_zero},
    {.name = "Unique", .outputs = {1, 4}, .infer = infer_unique, .kernel = unique},
};

}  // namespace
}  // namespace graphkiln
