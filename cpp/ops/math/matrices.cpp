// Matrix products and determinants.

#include "ops/math/matrices.h"

#include <map>
#include <numeric>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "base/tensor/convert.h"
#include "base/tensor/copy.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/broadcast.h"
#include "ops/support/panel.h"
#include "ops/support/scalar_math.h"

namespace graphkiln {
namespace {

// The axes ahead of the matrices.
template <class T>
std::vector<T> batch_of(const std::vector<T>& shape) {
  return {shape.begin(), shape.end() - std::min<size_t>(shape.size(), 2)};
}

void infer_matmul(Inference& rule) {
  rule.expect_same_types(0, 1);
  infer_product_shape(rule);
}

// A task's share of a product, for which the right operand's part stays in cache.
constexpr int64_t kRows = 256, kColumns = 32;

// `b` and `c` have rows of `pitch` elements, of which this takes the first `columns`.
template <class T>
void multiply_block(const T* a, const T* b, T* c, int64_t rows, int64_t depth, int64_t columns,
                    int64_t pitch, typename SmallProduct<T>::Routine routine) {
  Panel<T> panel(depth, columns);
  cancellable_for(depth, [&](int64_t k) { std::copy_n(b + k * pitch, columns, panel.row(k)); });
  for (int64_t i = 0; i < rows; ++i) std::fill_n(c + i * pitch, columns, 0);
  panel.multiply_add({a, depth, 1}, rows, c, pitch, routine);
}

template <class T>
void multiply_as(const Tensor& a, const Tensor& b, const Tensor& c,
                 typename SmallProduct<T>::Routine routine) {
  const int64_t m = a.rank() > 1 ? a.shape[a.rank() - 2] : 1;
  const int64_t n = b.rank() > 1 ? b.shape.back() : 1;
  const int64_t depth = a.shape.back();
  const Shape batch(c.shape.begin(), c.shape.end() - (a.rank() > 1) - (b.rank() > 1));
  const Layout lefts = Layout::dense(batch_of(a.shape)).broadcast(batch);
  const Layout rights = Layout::dense(batch_of(b.shape)).broadcast(batch);
  const int64_t across = ceil_div(n, kColumns);
  const int64_t blocks = ceil_div(m, kRows) * across;
  parallel_for(count_of(batch) * blocks, c.count() * depth / 4, [&](int64_t task, int) {
    const int64_t item = task / blocks;
    const int64_t row = task % blocks / across * kRows;
    const int64_t column = task % across * kColumns;
    const int64_t left = (offset_of(lefts, item, batch.size()) * m + row) * depth;
    const int64_t right = offset_of(rights, item, batch.size()) * depth * n + column;
    multiply_block(static_cast<const T*>(a.data) + left, static_cast<const T*>(b.data) + right,
                   static_cast<T*>(c.data) + (item * m + row) * n + column,
                   std::min(kRows, m - row), depth, std::min(kColumns, n - column), n, routine);
  });
}

void multiply(const Tensor& a, const Tensor& b, const Tensor& c, const VectorRoutines& routines) {
  if (is(a.dtype, Integers)) return multiply_as<uint64_t>(a, b, c, add_terms<uint64_t>);
  dispatch_floats(a.dtype, [&]<class T>() { multiply_as<T>(a, b, c, routines.multiply<T>()); });
}

void infer_grouped_matmul(Inference& rule) {
  rule.expect_same_types(0, 1);
  rule.expect_same_types(0, 3);
  rule.expect(2, Integers);
  const bool transposed = rule.attributes.flag("transB");
  const Dims& tokens = rule.shape(0, 2);
  const Dims& weights = rule.shape(1, 3);
  const Dims& choices = rule.shape(2, 2);
  const Dim& width = weights[transposed ? 1 : 2];
  unify(tokens[1], weights[transposed ? 2 : 1], "the depths of input and weights");
  if (rule.has(3)) {
    unify(rule.shape(3, 2)[0], weights[0], "the groups of bias and weights");
    unify(rule.shape(3)[1], width, "the widths of bias and weights");
  }
  rule.set_shape(
      {unify(tokens[0], choices[0], "the rows of input and indices"), choices[1], width});
}

// One item of a tensor's first axis, borrowed.
Tensor item_of(const Tensor& tensor, int64_t index) {
  const Shape shape(tensor.shape.begin() + 1, tensor.shape.end());
  return {tensor.dtype, shape, tensor.at(index * count_of(shape))};
}

// Each group takes one product, of all the rows that chose it.
void grouped_matmul(Call& call) {
  const Tensor& tokens = call.in(0);
  const DType dtype = tokens.dtype;
  const int64_t depth = tokens.shape[1];
  const int64_t selections = call.out().shape[1];
  const int64_t width = call.out().shape[2];
  const int64_t groups = call.in(1).shape[0];
  std::map<int64_t, Ints> places_by_group;
  const Ints choices = call.in(2).to_ints();
  cancellable_for(std::ssize(choices), [&](int64_t place) {
    const int64_t group = choices[place];
    require(group >= 0 && group < groups, "group ", group, " is out of range for ", groups,
            " groups");
    places_by_group[group].push_back(place);
  });
  for (const auto& chosen : places_by_group) {
    const int64_t group = chosen.first;
    const Ints& places = chosen.second;
    const int64_t count = std::ssize(places);
    check_cancelled_before(work_of({count, depth, width}));
    const Tensor rows = Tensor::empty(dtype, {count, depth});
    const Tensor products = Tensor::empty(dtype, {count, width});
    cancellable_for(count, [&](int64_t i) {
      copy_elements(dtype, tokens.at(places[i] / selections * depth), rows.at(i * depth), depth);
    });
    Tensor weights = item_of(call.in(1), group);
    if (call.attributes.flag("transB"))
      weights = weights.gathered(weights.layout().transposed({1, 0}));
    multiply(rows, weights, products, kPortableRoutines);
    if (call.has(3)) {
      dispatch_floats(dtype, [&]<class T>() {
        map_elements<T, T>(products, plus, products, item_of(call.in(3), group));
      });
    }
    cancellable_for(count, [&](int64_t i) {
      copy_elements(dtype, products.at(i * width), call.out().at(places[i] * width), width);
    });
  }
}

void infer_gemm(Inference& rule) {
  rule.expect_same_types(0, 2);
  const Dim& width = rule.shape(1, 2)[rule.attributes.flag("transB") ? 0 : 1];
  Dims shape = rule.shape(0);
  require(!shape.empty(), "A is a scalar");
  if (rule.attributes.flag("transA") && shape.size() > 1) shape[shape.size() - 2] = shape.back();
  shape.back() = width;
  if (rule.has(2)) expect_broadcasts_to(rule.shape(2), shape, "C");
}

Value* transposed_matrices(Builder& b, Value* value) {
  Ints permutation(value->fact.shape ? value->fact.shape->size() : 2);
  if (permutation.size() < 2) return value;
  std::iota(permutation.begin(), permutation.end(), 0);
  std::swap(permutation.back(), permutation[permutation.size() - 2]);
  return b.op("Transpose", {value}, {{"perm", permutation}});
}

void expand_gemm(Builder& b) {
  const float alpha = b.attributes.real("alpha", 1);
  const float beta = b.in(2) != nullptr ? b.attributes.real("beta", 1) : 0;
  const DType dtype = b.in(0)->fact.dtype;
  const bool fractional =
      is(dtype, Integers) && (alpha != std::trunc(alpha) || beta != std::trunc(beta));
  const auto operand = [&](size_t input, std::string_view transposes) {
    return b.attributes.flag(transposes) ? transposed_matrices(b, b.in(input)) : b.in(input);
  };
  const auto scaled = [&](Value* value, float factor) {
    if (fractional) value = b.cast(value, DType::Float64);
    return factor == 1 ? value : b.op("Mul", {value, b.scalar(factor, value)});
  };
  Value* result = scaled(b.op("MatMul", {operand(0, "transA"), operand(1, "transB")}), alpha);
  if (beta != 0) result = b.op("Add", {result, scaled(b.in(2), beta)});
  b.replace(fractional ? b.cast(result, dtype) : result);
}

void infer_det(Inference& rule) {
  const Dims& shape = rule.shape(0);
  require(shape.size() >= 2 && !differ(shape.back(), shape[shape.size() - 2]),
          "it needs square matrices, but got shape ", shape);
  rule.set_shape(batch_of(shape));
}

// By elimination with partial pivoting, which destroys the matrix.
double determinant(double* matrix, int64_t n) {
  // Elimination ends at a zero pivot, perhaps ahead of a NaN.
  if (std::any_of(matrix, matrix + n * n, is_nan<double>)) return NAN;
  double result = 1;
  for (int64_t k = 0; k < n && result != 0; ++k) {
    check_cancelled_before(n * n);
    double* top = matrix + k * n;
    double* pivot = top;
    for (double* row = top + n; row < matrix + n * n; row += n) {
      if (std::abs(row[k]) > std::abs(pivot[k]) || std::isnan(row[k])) pivot = row;
    }
    result *= pivot == top ? pivot[k] : -pivot[k];
    if (pivot != top) std::swap_ranges(top, top + n, pivot);
    for (double* row = top + n; row < matrix + n * n; row += n) {
      const double factor = row[k] / top[k];
      for (int64_t j = k + 1; j < n; ++j) row[j] -= factor * top[j];
    }
  }
  return result;
}

void det(Call& call) {
  const int64_t n = call.in(0).shape.back();
  std::vector<double> matrices = call.in(0).to_doubles();
  const Tensor results = Tensor::empty(DType::Float64, call.out().shape);
  parallel_for(results.count(), work_of({call.in(0).count(), n}), [&](int64_t i, int) {
    results.as<double>()[i] = determinant(matrices.data() + i * n * n, n);
  });
  convert(results, call.out());
}

const Operators registered{
    {.name = "MatMul",
     .inputs = {2},
     .types = Numbers,
     .flags = Widens,
     .infer = infer_matmul,
     .kernel = portably<matmul>},
    {.name = "Gemm",
     .inputs = {2, 3},
     .types = Numbers,
     .infer = infer_gemm,
     .expand = expand_gemm},
    {.name = "GroupedMatMul",
     .inputs = {3, 4},
     .types = Floats,
     .flags = Widens,
     .infer = infer_grouped_matmul,
     .kernel = grouped_matmul},
    {.name = "Det", .types = Floats, .infer = infer_det, .kernel = det},
};

}  // namespace

void matmul(Call& call, const VectorRoutines& routines) {
  multiply(call.in(0), call.in(1), call.out(), routines);
}

void infer_product_shape(Inference& rule) {
  const Dims& a = rule.shape(0);
  const Dims& b = rule.shape(1);
  require(!a.empty() && !b.empty() && !differ(a.back(), b[batch_of(b).size()]),
          "cannot multiply shapes ", a, " and ", b);
  Dims shape = broadcast(batch_of(a), batch_of(b));
  if (a.size() > 1) shape.push_back(a[a.size() - 2]);
  if (b.size() > 1) shape.push_back(b.back());
  rule.set_shape(std::move(shape));
}

}  // namespace graphkiln
