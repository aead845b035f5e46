// Operators that reduce some axes to one number each.

#include <numeric>
#include <optional>

#include "base/simd_for.h"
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

template <class T, class Result>
Result fold(Row<T> row, Result result, const auto& combine) {
  row.for_each([&](T x) { result = combine(result, x); });
  return result;
}

// A reduction that takes each element once, into a total that `finish` turns into the result.
template <class Step, class Finish>
struct Folding {
  Step step;
  Finish finish;
  int start = 0;

  template <class T>
  auto operator()(Row<T> row) const {
    return finish(fold(row, static_cast<Total<T>>(start), step), row.length, T{});
  }

  // The same for each column, in the same order, and without transposing them into rows.
  template <class T>
  void down_columns(const T* x, AxisSplit split, T* y) const {
    constexpr int64_t kStrip = 512;
    const int64_t strips = ceil_div(split.inner, kStrip);
    const int64_t width = ceil_div(split.inner, strips);
    parallel_ranges(split.outer * strips, split.length * width, [&](int64_t begin, int64_t end) {
      std::array<Total<T>, kStrip> totals;
      for (int64_t task = begin; task < end; ++task) {
        const int64_t column = task % strips * width;
        const int64_t count = std::min(width, split.inner - column);
        std::fill_n(totals.begin(), count, start);
        cancellable_for(split.length,
                        [&, plane = x + task / strips * split.length * split.inner](int64_t i) {
                          simd_for(count, [&, row = plane + i * split.inner + column](int64_t j) {
                            totals[j] = step(totals[j], row[j]);
                          });
                        });
        for (int64_t j = 0; j < count; ++j)
          y[task / strips * split.inner + column + j] =
              static_cast<T>(finish(totals[j], split.length, T{}));
      }
    });
  }
};
template <class Step, class Finish>
Folding(Step, Finish, int = 0) -> Folding<Step, Finish>;

// The shape as three axes, if those reduced are neighbours and leave long rows.
std::optional<AxisSplit> as_columns(const Shape& shape, AxisSet axes) {
  Shape split{1, 1, 1};
  size_t part = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (axes[axis] != (part == 1) && ++part == split.size()) return std::nullopt;
    split[part] *= shape[axis];
  }
  return split[2] >= 16 ? std::optional(AxisSplit(split, 1)) : std::nullopt;
}

// Reduces in the type `computed`, which is one of `Ts`.
template <auto Reduce, class... Ts>
void reduce_as(Call& call, DType computed) {
  const Ints axes = call.has(1) ? call.in(1).to_ints() : Ints{};
  const Tensor& input = call.in(0);
  const AxisSet reduced = reduced_axes(axes, input.rank(), call.attributes);
  dispatch<Ts...>(computed, [&]<class T>() {
    if constexpr (requires { Reduce.step; }) {
      if (const auto split = as_columns(input.shape, reduced); split && input.dtype == computed)
        return Reduce.down_columns(input.as<T>(), *split, call.out().as<T>());
    }
    Rows::reading(input, reduced).reduce<T, T>(call.out(), [](Row<T> row) {
      return static_cast<T>(Reduce(row));
    });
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

constexpr auto add = [](auto total, auto x) { return total + x; };
constexpr auto add_square = []<class Sum>(Sum total, auto x) { return total + Sum(x) * Sum(x); };
constexpr auto as_is = [](auto total, auto...) { return total; };

constexpr auto average = []<class T>(Total<T> total, int64_t count, T) {
  if constexpr (std::is_integral_v<T>) {
    return count == 0 ? 0 : static_cast<T>(total) / static_cast<T>(count);
  } else {
    return total / static_cast<double>(count);
  }
};

constexpr Folding sum{add, as_is};
constexpr Folding mean{add, average};
constexpr Folding log_sum{add, [](double total, auto...) { return std::log(total); }};
constexpr Folding sum_of_magnitudes{[](auto total, auto x) { return total + magnitude(x); }, as_is};
constexpr Folding sum_of_squares{add_square, as_is};
constexpr Folding euclidean_norm{add_square,
                                 [](double total, auto...) { return std::sqrt(total); }};
constexpr Folding multiplied{[](auto total, auto x) { return total * x; }, as_is, 1};

constexpr auto largest = []<class T>(Row<T> row) { return fold(row, kLowest<T>, larger); };
constexpr auto smallest = []<class T>(Row<T> row) { return fold(row, kHighest<T>, smaller); };

constexpr auto log_sum_exp = []<class T>(Row<T> row) -> double {
  const T top = largest(row);
  if (!std::isfinite(top)) return top;
  return top +
         std::log(fold(row, 0.0, [=](double total, T x) { return total + std::exp(x - top); }));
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
