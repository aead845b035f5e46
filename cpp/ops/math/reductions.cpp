// Operators that reduce some axes to one number each.

#include <numeric>

#include "base/tensor/convert.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/broadcast.h"
#include "ops/support/rows.h"
#include "ops/support/scalar_math.h"

namespace graphkiln {
namespace {

AxisSet reduced_axes(const Ints& axes, size_t rank, const Attributes& attributes) {
  if (axes.empty() && !attributes.flag("noop_with_empty_axes")) return axes_from(0);
  AxisSet set;  // exporters do repeat axes here, and give a scalar one
  for (const int64_t axis : axes) set.set(normalize_axis(axis, std::max<size_t>(rank, 1)));
  return set;
}

void set_reduced_shape(Inference& rule, AxisSet axes) {
  const bool keep = rule.attributes.flag("keepdims", true);
  Dims shape;
  for (size_t axis = 0; axis < rule.rank(0); ++axis) {
    if (keep || !axes[axis]) shape.push_back(axes[axis] ? 1 : rule.shape(0)[axis]);
  }
  rule.set_shape(std::move(shape));
}

void infer_reduce(Inference& rule) {
  if (rule.has(1)) rule.expect(1, Integers);
  if (rule.attributes.flag("keepdims", true)) rule.set_shape(unknown_dims(rule.rank(0)));
  const Ints axes = rule.has(1) ? rule.ints(1) : Ints{};
  set_reduced_shape(rule, reduced_axes(axes, rule.rank(0), rule.attributes));
}

// Exporters count elements as the product of a shape.
void infer_product(Inference& rule) {
  infer_reduce(rule);
  const Fact& input = rule.in(0);
  if (input.constant || !input.elements) return;
  const auto is_size = [](const Dim& dim) { return dim.is_non_negative(); };
  if (!std::ranges::all_of(*input.elements, is_size)) return;
  // An unknown factor goes first, so that overflow gives an unknown and not an error.
  Dims factors = *input.elements;
  std::ranges::sort(factors, {}, &Dim::is_constant);
  rule.out().elements = Dims{product(factors)};
}

template <class T>
using Row = WidenedRow<T>;

// Reduces in the type `computed`, which is one of `Ts`.
template <auto Reduce, class... Ts>
void reduce_as(Call& call, DType computed) {
  const Ints axes = call.has(1) ? call.in(1).to_ints() : Ints{};
  const Tensor& input = call.in(0);
  const Rows rows = Rows::reading(input, reduced_axes(axes, input.rank(), call.attributes));
  dispatch<Ts...>(computed, [&]<class T>() {
    rows.reduce<T, T>(call.out(), [](Row<T> row) { return static_cast<T>(Reduce(row)); });
  });
}

template <auto Reduce, class... Others>
void reduce(Call& call) {
  reduce_as<Reduce, float, double, int64_t, uint64_t, Others...>(call, widened(call.in(0).dtype));
}

// For functions of real numbers, whose results are truncated if the input holds integers.
template <auto Reduce>
void reduce_reals(Call& call) {
  const DType dtype = call.in(0).dtype;
  reduce_as<Reduce, float, double>(call, is(dtype, Floats) ? widened(dtype) : DType::Float64);
}

template <class T, class Result>
Result fold(Row<T> row, Result result, const auto& combine) {
  row.for_each([&](T x) { result = combine(result, x); });
  return result;
}

template <class T>
Total<T> sum_of(Row<T> row, const auto& term) {
  return fold(row, Total<T>{0}, [&](Total<T> total, T x) { return total + term(x); });
}

constexpr auto sum = []<class T>(Row<T> row) { return sum_of(row, std::identity{}); };
constexpr auto sum_of_magnitudes = []<class T>(Row<T> row) { return sum_of(row, magnitude); };
constexpr auto sum_of_squares = []<class T>(Row<T> row) {
  return sum_of(row, [](Total<T> x) { return x * x; });
};
constexpr auto euclidean_norm = [](auto row) { return std::sqrt(sum_of_squares(row)); };
constexpr auto log_sum = [](auto row) { return std::log(sum(row)); };

constexpr auto mean = []<class T>(Row<T> row) {
  if constexpr (std::is_integral_v<T>) {
    return row.length == 0 ? 0 : static_cast<T>(sum(row)) / static_cast<T>(row.length);
  } else {
    return sum(row) / static_cast<double>(row.length);
  }
};

constexpr auto multiplied = []<class T>(Row<T> row) {
  return fold(row, Total<T>{1}, std::multiplies<Total<T>>());
};
constexpr auto largest = []<class T>(Row<T> row) { return fold(row, kLowest<T>, larger); };
constexpr auto smallest = []<class T>(Row<T> row) { return fold(row, kHighest<T>, smaller); };

constexpr auto log_sum_exp = []<class T>(Row<T> row) -> double {
  const T top = largest(row);
  if (!std::isfinite(top)) return top;
  return top + std::log(sum_of(row, [=](T x) { return std::exp(x - top); }));
};

// An empty set's extreme is an end of the result's own range, which widening would lose.
template <auto Reduce, bool Highest>
void reduce_extreme(Call& call) {
  const Tensor& output = call.out();
  if (call.in(0).count() > 0 || !is(output.dtype, Integers) || bits_of(output.dtype) == 64)
    return reduce<Reduce, bool>(call);
  const int64_t range = int64_t{1} << bits_of(output.dtype);
  const int64_t lowest = is(output.dtype, Signed) ? -range / 2 : 0;
  const Tensor end = Tensor::scalar(Highest ? lowest + range - 1 : lowest);
  map_elements<int64_t>(output, std::identity{}, end);
}

Op reduction(std::string_view name, void (*kernel)(Call&), int types = Numbers,
             void (*infer)(Inference&) = infer_reduce) {
  return {.name = name, .inputs = {1, 2}, .types = types, .infer = infer, .kernel = kernel};
}

void infer_position(Inference& rule) {
  rule.set_type(0, DType::Int64);
  const size_t axis = rule.axis(0);
  set_reduced_shape(rule, only(axis));
  require(rule.shape(0)[axis] != 0 || !product(*rule.out().shape).is_positive(), "axis ", axis,
          " is empty");
}

// As in NumPy, NaN beats every number.
template <auto Beats>
void find_position(Call& call) {
  const bool last = call.attributes.flag("select_last_index");
  const Rows rows = Rows::reading(call.in(0), only(call.axis(0)));
  dispatch_numbers(widened(call.in(0).dtype), [&]<class T>() {
    const auto beats = [](T a, T b) { return Beats(a, b) || (is_nan(a) && !is_nan(b)); };
    rows.reduce<T, int64_t>(call.out(), [&](Row<T> row) {
      T best = Beats(1, 0) ? kLowest<T> : kHighest<T>;
      int64_t i = 0;
      int64_t position = 0;
      row.for_each([&](T x) {
        // The first test alone dismisses most elements.
        if (!Beats(best, x) && (last ? !beats(best, x) : beats(x, best))) {
          best = x;
          position = i;
        }
        ++i;
      });
      return position;
    });
  });
}

Op position(std::string_view name, void (*kernel)(Call&)) {
  return {.name = name, .types = Numbers, .infer = infer_position, .kernel = kernel};
}

const Operators registered{
    reduction("ReduceSum", reduce<sum>),
    reduction("ReduceMean", reduce<mean>),
    reduction("ReduceProd", reduce<multiplied>, Numbers, infer_product),
    reduction("ReduceL1", reduce<sum_of_magnitudes>),
    reduction("ReduceSumSquare", reduce<sum_of_squares>),
    reduction("ReduceL2", reduce_reals<euclidean_norm>),
    reduction("ReduceLogSum", reduce_reals<log_sum>),
    reduction("ReduceLogSumExp", reduce_reals<log_sum_exp>),
    reduction("ReduceMax", reduce_extreme<largest, false>, Numbers | Bools),
    reduction("ReduceMin", reduce_extreme<smallest, true>, Numbers | Bools),
    position("ArgMax", find_position<std::greater{}>),
    position("ArgMin", find_position<std::less{}>),
};

}  // namespace
}  // namespace graphkiln
