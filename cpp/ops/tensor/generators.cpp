// Operators that write a regular pattern: ramps, diagonals and triangles.

#include <cmath>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "base/tensor/copy.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/indexing.h"

namespace graphkiln {
namespace {

void infer_range(Inference& rule) {
  rule.set_shape(unknown_dims(1));
  for (size_t i = 0; i < 3; ++i) {
    rule.expect_same_types(0, i);
    require(!differ(product(rule.shape(i)), 1), "its input ", i, " must be one number");
  }
  if (is(rule.dtype(0), Floats)) {
    const auto number = [&](size_t input) { return rule.tensor(input).to_double(); };
    const double length = std::ceil((number(1) - number(0)) / number(2));
    require(number(2) != 0 && length < 0x1p62, "cannot count from ", number(0), " to ", number(1),
            " in steps of ", number(2));
    return rule.set_shape({static_cast<int64_t>(std::max(length, 0.0))});
  }
  const Dim start = rule.elements(0)[0];
  const Dim limit = rule.elements(1)[0];
  const Dim step = rule.elements(2)[0];
  if (!step.is_constant()) return;
  require(step != 0, "its step is zero");
  const Dim length = max((limit - start - (step.value() > 0 ? 1 : -1)) / step + 1, 0);
  rule.set_shape({length});
  if (start.is_constant() || !length.is_constant() || length.value() > Fact::kMostElements) return;
  Dims& elements = rule.out().elements.emplace();
  for (int64_t i = 0; i < length.value(); ++i) elements.push_back(start + step * i);
}

void range(Call& call) {
  dispatch_numbers(call.in(0).dtype, [&]<class T>() {
    const T start = *call.in(0).as<T>();
    const T step = *call.in(2).as<T>();
    const std::span<T> y = call.out().span<T>();
    parallel_ranges(std::ssize(y), 1, [&](int64_t begin, int64_t end) {
      // By value, so that no store can alias them.
      cancellable_for(end - begin, [y, start, step, begin](int64_t i) {
        y[begin + i] = start + static_cast<T>(begin + i) * step;
      });
    });
  });
}

void fill(const Tensor& tensor, const void* element) {
  const Layout repeated{tensor.shape, Ints(tensor.rank())};
  StridedCopy(tensor.dtype, repeated, tensor.layout())(element, tensor.data);
}

void infer_eye_like(Inference& rule) {
  if (rule.attributes.has("dtype"))
    rule.set_type(0, dtype_from_onnx(rule.attributes.get<int64_t>("dtype")));
  rule.set_shape(unknown_dims(2));
  rule.set_shape(rule.shape(0, 2));
}

void eye_like(Call& call) {
  const Tensor& y = call.out();
  const Tensor values = converted(Tensor::of(Ints{0, 1}), y.dtype);
  const int64_t rows = y.shape[0];
  const int64_t columns = y.shape[1];
  const int64_t k = std::clamp(call.attributes.integer("k", 0), -rows, columns);
  fill(y, values.at(0));
  dispatch_storage(y.dtype, [&]<class T>() {
    for (int64_t row = std::max<int64_t>(-k, 0); row < std::min(rows, columns - k); ++row)
      elements_of<T>(y)[row * columns + row + k] = elements_of<T>(values)[1];
  });
}

void infer_trilu(Inference& rule) {
  infer_same_shape(rule);
  if (rule.has(1)) rule.expect(1, Integers);
  require(rule.rank(0) >= 2, "its input needs at least 2 axes");
}

void trilu(Call& call) {
  const Tensor& x = call.in(0);
  const AxisSplit split(x.shape, x.rank() - 2);
  const int64_t columns = split.inner;
  const int64_t k = std::clamp(call.has(1) ? call.in(1).to_int() : 0, -split.length, columns);
  const bool upper = call.attributes.flag("upper", true);
  dispatch_storage(x.dtype, [&]<class T>() {
    parallel_ranges(
        split.outer * split.length, columns * copy_work(x.dtype), [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const int64_t edge =
                std::clamp<int64_t>(row % split.length + k + (upper ? 0 : 1), 0, columns);
            const T* from = elements_of<T>(x) + row * columns;
            T* to = elements_of<T>(call.out()) + row * columns;
            const int64_t kept = upper ? edge : 0;
            const int64_t count = upper ? columns - edge : edge;
            cancellable_copy(from + kept, count, to + kept);
            cancellable_ranges(columns - count,
                               [zeros = upper ? to : to + edge](int64_t first, int64_t last) {
                                 std::fill(zeros + first, zeros + last, T{});
                               });
          }
        });
  });
}

void infer_one_hot(Inference& rule) {
  rule.set_type(0, rule.dtype(2));
  rule.expect(1, Numbers);
  Dims shape = rule.shape(0);
  const size_t axis = normalize_axis(rule.attributes.integer("axis", -1), shape.size() + 1);
  Dim& depth = *shape.insert(shape.begin() + static_cast<int64_t>(axis), Dim::unknown());
  rule.set_shape(shape);
  require(!differ(product(rule.shape(1)), 1), "its depth must be one number");
  require(!differ(product(rule.shape(2)), 2), "it needs two values, but has ", rule.shape(2));
  depth = is(rule.dtype(1), Integers) ? rule.elements(1)[0] : rule.tensor(1).to_int();
  rule.set_shape(shape);
}

void one_hot(Call& call) {
  const Tensor& y = call.out();
  const AxisSplit split(y.shape, normalize_axis(call.attributes.integer("axis", -1), y.rank()));
  const int64_t depth = split.length;
  const int64_t inner = split.inner;
  const Ints indices = call.in(0).to_ints();
  const int64_t lowest = is(call.in(0).dtype, Unsigned) ? 0 : -depth;
  fill(y, call.in(2).at(0));
  cancellable_for(split.outer * inner, [&](int64_t i) {
    if (indices[i] < lowest || indices[i] >= depth) return;
    const int64_t row = i / inner * depth + checked_index(indices[i], depth);
    copy_elements(y.dtype, call.in(2).at(1), y.at(row * inner + i % inner), 1);
  });
}

const Operators registered{
    {.name = "Range",
     .inputs = {3},
     .types = Numbers,
     .flags = Widens,
     .infer = infer_range,
     .kernel = range},
    {.name = "EyeLike", .infer = infer_eye_like, .kernel = eye_like},
    {.name = "Trilu", .inputs = {1, 2}, .infer = infer_trilu, .kernel = trilu},
    {.name = "OneHot", .inputs = {3}, .types = Numbers, .infer = infer_one_hot, .kernel = one_hot},
};

}  // namespace
}  // namespace graphkiln
