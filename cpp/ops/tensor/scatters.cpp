// Operators that write elements by index.

#include <algorithm>
#include <cmath>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "base/tensor/copy.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/nn/window.h"
#include "ops/support/choice.h"
#include "ops/support/indexing.h"
#include "ops/support/operands.h"

namespace graphkiln {
namespace {

enum class Reduction : uint8_t { None, Add, Mul, Max, Min, Mean };

Reduction reduction_of(const Attributes& attributes) {
  return choice<Reduction>(attributes, "reduction", {"none", "add", "mul", "max", "min", "mean"});
}

void copy(const Tensor& from, const Tensor& to) {
  StridedCopy(from.dtype, from.layout(), to.layout())(from.data, to.data);
}

// Calls `apply(row, update)` in the order of the updates. Threads share out the target's rows, so
// repeated indices do not race; that pays only for long rows, since each reads all the indices.
template <class T>
void update_rows(const Tensor& target, const IndexedRows& rows, const Tensor& updates, auto apply) {
  const int64_t length = rows.length;
  const int64_t count = target.count() / length;
  const auto update = [&](int64_t begin, int64_t end) {
    cancellable_for(std::ssize(rows.numbers), [&](int64_t i) {
      const int64_t number = rows.numbers[i];
      if (number < begin || number >= end) return;
      check_cancelled_before(length);
      apply(elements_of<T>(target) + number * length, elements_of<T>(updates) + i * length);
    });
  };
  length < 64 ? update(0, count) : parallel_ranges(count, ceil_div(updates.count(), count), update);
}

void put_rows(const Tensor& target, const IndexedRows& rows, const Tensor& updates) {
  dispatch_storage(target.dtype, [&]<class T>() {
    update_rows<T>(target, rows, updates, [length = rows.length](T* to, const T* from) {
      if (length == 1) {
        *to = *from;
      } else {
        cancellable_copy(from, length, to);
      }
    });
  });
}

// Sums in a type that cannot overflow, and rounds integers down.
template <class T>
void average_rows(const Tensor& target, const IndexedRows& rows, const Tensor& updates) {
  using Sum = std::conditional_t<std::is_integral_v<T>, __int128_t, long double>;
  const std::span<T> y = target.span<T>();
  std::vector<Sum> sums;
  sums.reserve(y.size());
  cancellable_for(std::ssize(y), [&](int64_t i) { sums.push_back(y[i]); });
  Ints counts = cancellable_vector<int64_t>(std::ssize(y) / rows.length, 1);
  const T* update = updates.as<T>();
  cancellable_for(std::ssize(rows.numbers), [&](int64_t row) {
    check_cancelled_before(rows.length);
    const int64_t number = rows.numbers[row];
    ++counts[number];
    for (int64_t i = 0; i < rows.length; ++i) sums[number * rows.length + i] += *update++;
  });
  cancellable_for(std::ssize(y), [&](int64_t i) {
    const auto count = static_cast<Sum>(counts[i / rows.length]);
    if (std::is_integral_v<T> && sums[i] < 0) sums[i] -= count - 1;
    y[i] = static_cast<T>(sums[i] / count);
  });
}

template <class T>
void reduce_rows(Reduction reduction, const Tensor& target, const IndexedRows& rows,
                 const Tensor& updates) {
  // Integers wrap, which only unsigned ones may.
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const auto with = [&](auto combine) {
    update_rows<T>(target, rows, updates, [=, length = rows.length](T* to, const T* from) {
      for (int64_t i = 0; i < length; ++i) to[i] = static_cast<T>(combine(to[i], from[i]));
    });
  };
  switch (reduction) {
    case Reduction::Add: return with(std::plus<Wrapping>());
    case Reduction::Mul: return with(std::multiplies<Wrapping>());
    case Reduction::Max: return with([](T a, T b) { return std::isnan(b) ? b : std::max(a, b); });
    case Reduction::Min: return with([](T a, T b) { return std::isnan(b) ? b : std::min(a, b); });
    default: return average_rows<T>(target, rows, updates);
  }
}

void scatter(Reduction reduction, const Tensor& x, const IndexedRows& rows, const Tensor& updates,
             const Tensor& y) {
  copy(x, y);
  if (reduction == Reduction::None) return put_rows(y, rows, updates);
  const DType wide = y.dtype == DType::Bool ? DType::Int64 : widened(y.dtype);
  const Tensor totals = converted(y, wide);
  dispatch_numbers(
      wide, [&]<class T>() { reduce_rows<T>(reduction, totals, rows, converted(updates, wide)); });
  if (wide != y.dtype) convert(totals, y);
}

void scatter(Call& call, const IndexedRows& rows) {
  scatter(reduction_of(call.attributes), call.in(0), rows, call.in(2), call.out());
}

void infer_scatter(Inference& rule) {
  infer_same_shape(rule);
  rule.expect_same_types(0, 2);
  const Reduction reduction = reduction_of(rule.attributes);
  if (reduction != Reduction::None)
    rule.expect(0, reduction == Reduction::Mean ? Numbers : Numbers | Bools);
}

void infer_scatter_elements(Inference& rule) {
  infer_scatter(rule);
  check_element_indices(rule);
  expect_shape(rule, 2, rule.shape(1));
}

// The part of a tensor from `begin` to `end` along its first axis.
Tensor slab_of(Tensor tensor, int64_t begin, int64_t end) {
  tensor.data = tensor.at(tensor.count() / tensor.shape[0] * begin);
  tensor.shape[0] = end - begin;
  return tensor;
}

// Along a later axis, no update leaves its slab of the first. Threads can then share out slabs,
// each small enough to stay in cache with its offsets.
void scatter_elements(Call& call) {
  constexpr int64_t kSlabElements = 8192;
  const Tensor &x = call.in(0), &indices = call.in(1);
  const size_t axis = call.axis(0);
  const int64_t count = x.shape[0];
  if (axis == 0 || count < 2 || indices.shape[0] != count || indices.count() == 0)
    return scatter(call, element_rows(x.shape, indices, axis));
  const Reduction reduction = reduction_of(call.attributes);
  const int64_t elements = std::max(x.count(), indices.count());
  const int64_t step = ceil_div(kSlabElements, elements / count);
  parallel_for(ceil_div(count, step), 4 * elements, [&](int64_t task, int) {
    const auto slab = [&](const Tensor& tensor) {
      return slab_of(tensor, task * step, std::min(count, (task + 1) * step));
    };
    const Tensor part = slab(x);
    scatter(reduction, part, element_rows(part.shape, slab(indices), axis), slab(call.in(2)),
            slab(call.out()));
  });
}

void expand_scatter(Builder& b) { b.replace(b.op("ScatterElements", b.node.inputs, b.attributes)); }

void infer_scatter_nd(Inference& rule) {
  infer_scatter(rule);
  expect_shape(rule, 2, tuple_rows_shape(rule, 0));
}

void scatter_nd(Call& call) { scatter(call, tuple_rows(call.in(0).shape, call.in(1), 0)); }

void infer_max_unpool(Inference& rule) {
  rule.expect(1, Integers);
  const std::span<const Dim> input = image_shape(rule);
  rule.set_shape(unknown_dims(input.size()));
  expect_shape(rule, 1, rule.shape(0));
  expect_shape(rule, 2, {std::ssize(input)});
  if (rule.has(2)) return rule.set_shape(rule.elements(2));
  const Dims kernel = to_dims(rule.attributes.get<Ints>("kernel_shape"));
  rule.set_shape(windowed_shape(input[0], input[1],
                                slide_transposed(rule.attributes, input.subspan(2), kernel)));
}

[[noreturn]] void refuse_place(int64_t index, int64_t count) {
  fail("index ", index, " is out of range for ", count, " elements");
}

void max_unpool(Call& call) {
  const Tensor& y = call.out();
  const Tensor indices = converted(call.in(1), DType::Int64);
  zero_elements(y.dtype, y.data, y.count());
  dispatch_storage(y.dtype, [&]<class T>() {
    cancellable_for(indices.count(),
                    [places = indices.as<int64_t>(), from = elements_of<T>(call.in(0)),
                     to = elements_of<T>(y), count = y.count()](int64_t i) {
                      const int64_t index = places[i];
                      if (index < 0 || index >= count) refuse_place(index, count);
                      to[index] = from[i];
                    });
  });
}

const Operators registered{
    {.name = "ScatterElements",
     .inputs = {3},
     .infer = infer_scatter_elements,
     .kernel = scatter_elements},
    {.name = "Scatter", .inputs = {3}, .expand = expand_scatter},
    {.name = "ScatterND", .inputs = {3}, .infer = infer_scatter_nd, .kernel = scatter_nd},
    {.name = "MaxUnpool",
     .inputs = {2, 3},
     .types = Floats,
     .infer = infer_max_unpool,
     .kernel = max_unpool},
};

}  // namespace
}  // namespace graphkiln
