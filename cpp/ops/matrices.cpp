// Matrix products and determinants.

#include "base/convert.h"
#include "base/thread_pool.h"
#include "ops/broadcast.h"
#include "ops/builder.h"
#include "ops/call.h"
#include "ops/inference.h"
#include "ops/scalar_math.h"

namespace graphkiln {
namespace {

// The axes ahead of the matrices.
template <class T>
std::vector<T> batch_of(const std::vector<T>& shape) {
  return {shape.begin(), shape.end() - std::min<size_t>(shape.size(), 2)};
}

void infer_matmul(Inference& rule) {
  rule.expect_same_types(0, 1);
  const Dims& a = rule.shape(0);
  const Dims& b = rule.shape(1);
  require(!a.empty() && !b.empty() && !differ(a.back(), b[batch_of(b).size()]),
          "cannot multiply shapes ", a, " and ", b);
  Dims shape = broadcast(batch_of(a), batch_of(b));
  if (a.size() > 1) shape.push_back(a[a.size() - 2]);
  if (b.size() > 1) shape.push_back(b.back());
  rule.set_shape(std::move(shape));
}

// A task's share of a product: so many rows, of as many columns as registers can sum at once.
constexpr int64_t kRows = 256, kColumns = 32;

// `b` and `c` have rows of `stride` elements, of which this takes the first `columns`.
template <class T>
void multiply_block(const T* a, const T* b, T* c, int64_t rows, int64_t depth, int64_t columns,
                    int64_t stride) {
  std::vector<T> panel(depth * kColumns);
  for (int64_t k = 0; k < depth; ++k) std::copy_n(b + k * stride, columns, &panel[k * kColumns]);
  for (int64_t i = 0; i < rows; ++i) {
    std::array<T, kColumns> sums{};
    for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll kColumns
      for (int64_t j = 0; j < kColumns; ++j) sums[j] += a[i * depth + k] * panel[k * kColumns + j];
    }
    std::copy_n(sums.begin(), columns, c + i * stride);
  }
}

template <class T>
void multiply(const Tensor& a, const Tensor& b, const Tensor& c) {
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
                   std::min(kRows, m - row), depth, std::min(kColumns, n - column), n);
  });
}

void matmul(Call& call) {
  dispatch_numbers(call.in(0).dtype,
                   [&]<class T>() { multiply<Wrapping<T>>(call.in(0), call.in(1), call.out()); });
}

void infer_gemm(Inference& rule) {
  rule.expect_same_types(0, 2);
  const Dims shape{rule.shape(0, 2)[rule.attributes.flag("transA") ? 1 : 0],
                   rule.shape(1, 2)[rule.attributes.flag("transB") ? 0 : 1]};
  if (rule.has(2)) expect_broadcasts_to(rule.shape(2), shape, "C");
}

void expand_gemm(Builder& b) {
  const float alpha = b.attributes.real("alpha", 1);
  const float beta = b.in(2) != nullptr ? b.attributes.real("beta", 1) : 0;
  const DType dtype = b.in(0)->fact.dtype;
  const bool fractional =
      is(dtype, Integers) && (alpha != std::trunc(alpha) || beta != std::trunc(beta));
  const auto operand = [&](size_t input, std::string_view transposes) {
    if (!b.attributes.flag(transposes)) return b.in(input);
    return b.op("Transpose", {b.in(input)}, {{"perm", Ints{1, 0}}});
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
  double result = 1;
  for (int64_t k = 0; k < n && result != 0; ++k) {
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
  parallel_for(results.count(), call.in(0).count() * n, [&](int64_t i, int) {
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
     .kernel = matmul},
    {.name = "Gemm",
     .inputs = {2, 3},
     .types = Numbers,
     .infer = infer_gemm,
     .expand = expand_gemm},
    {.name = "Det", .types = Floats, .infer = infer_det, .kernel = det},
};

}  // namespace
}  // namespace graphkiln
