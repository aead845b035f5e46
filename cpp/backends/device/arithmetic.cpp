// The functions of arrays.h that compute.

#include <algorithm>

#include "backends/device/arrays.h"

namespace graphkiln::device {
namespace {

// A batch of matrices as Gemm takes it: dense rows, perhaps of the transpose.
std::pair<Array, int64_t> gemm_operand(const Array& x) {
  const auto has_dense_rows = [](const Array& matrices) {
    return slice(matrices, 0, 0, 1).is_dense();
  };
  const Array transpose = x.with(x.transposed({0, 2, 1}));
  const bool flips = !has_dense_rows(x) && has_dense_rows(transpose);
  Array operand = flips ? transpose : has_dense_rows(x) ? x : dense(x);
  // Vendor libraries read meaning even into the strides of axes of size one.
  const int64_t columns = operand.shape[2];
  operand.strides = {x.shape[0] == 1 ? operand.count() : operand.strides[0], columns, 1};
  return {operand, flips};
}

Array batched_product(const Array& a, const Array& b) {
  Emitter& e = *a.emitter;
  const Shape shape{a.shape[0], a.shape[1], b.shape[2]};
  if (a.shape[2] == 0) return broadcast(like(a, 0), shape);
  Array y = e.temporary(a.dtype, shape);
  if (!e.can("Gemm", a.dtype) && (e.can("Matmul", a.dtype) || !is(a.dtype, Floats))) {
    e.call("Matmul", {a, b}, {y});
    return y;
  }
  const auto [left, flips_left] = gemm_operand(a);
  const auto [right, flips_right] = gemm_operand(b);
  const auto plain = [&](const Array& x) {
    return shape[0] == 1 ? x.with(Layout::dense({x.shape[1], x.shape[2]})) : x;
  };
  e.call("Gemm", {plain(left), plain(right), {}, 1.0, 0.0, flips_left, flips_right}, {plain(y)});
  return y;
}

int64_t count_along(const Array& x, const Ints& axes) {
  int64_t count = 1;
  for (const int64_t axis : axes) count *= x.shape[axis];
  return count;
}

Array sum_by_product(const Array& x, const Ints& axes) {
  Ints order = axes_between(0, x.rank());
  std::ranges::stable_partition(order, [&](int64_t a) { return std::ranges::count(axes, a) == 0; });
  const Shape shape = collapsed(x.shape, axes);
  const int64_t length = count_along(x, axes);
  const Array rows = reshaped(x.with(x.transposed(order)), {count_of(shape), length});
  return reshaped(matmul(rows, broadcast(like(x, 1), {length, 1})), shape);
}

}  // namespace

Shape collapsed(Shape shape, const Ints& axes) {
  for (const int64_t axis : axes) shape[axis] = 1;
  return shape;
}

Shape common_shape(Shape a, Shape b) {
  if (a.size() < b.size()) a.swap(b);
  std::transform(b.rbegin(), b.rend(), a.rbegin(), a.rbegin(),
                 [](int64_t m, int64_t n) { return m == 1 ? n : m; });
  return a;
}

Array map(const char* name, const std::vector<Array>& operands, std::vector<Argument> options,
          DType result) {
  Shape shape;
  for (const Array& x : operands) shape = common_shape(shape, x.shape);
  Emitter& e = *operands[0].emitter;
  Array y = e.temporary(result == DType::Undefined ? operands.back().dtype : result, shape);
  // Not every kernel broadcasts, but all follow strides of zero.
  std::vector<Layout> layouts;
  for (const Array& x : operands) layouts.push_back(broadcast(x, shape));
  layouts.push_back(y);
  coalesce(layouts);
  for (size_t i = operands.size(); i-- > 0;) {
    options.insert(options.begin(), operands[i].with(layouts[i]));
  }
  e.call(name, std::move(options), {y.with(layouts.back())});
  return y;
}

Array like(const Array& x, double number) { return x.emitter->scalar(number, x.dtype); }

Array cast(const Array& x, DType dtype) {
  if (x.dtype == dtype) return x;
  // Adding a negative zero changes no number, and ATen rounds the sum to the result's type.
  return x.emitter->either({[&] { return map("Cast", {x}, {}, dtype); },
                            [&] { return map("Add", {x, like(x, -0.0)}, {}, dtype); }});
}

Array operator+(const Array& a, const Array& b) { return map("Add", {a, b}); }

Array operator*(const Array& a, const Array& b) { return map("Mul", {a, b}); }

Array operator-(const Array& x) {
  return x.emitter->either({[&] { return map("Neg", {x}); }, [&] { return x * -1.0; }});
}

Array operator-(const Array& a, const Array& b) {
  return a.emitter->either({[&] { return map("Sub", {a, b}, {1.0}); }, [&] { return a + -b; }});
}

Array operator/(const Array& a, const Array& b) {
  return a.emitter->either(
      {[&] { return map("Div", {a, b}); }, [&] { return a * map("Reciprocal", {b}); }});
}

Array abs(const Array& x) {
  if (is(x.dtype, Unsigned)) return x;
  return x.emitter->either(
      {[&] { return map("Abs", {x}); }, [&] { return map("Maximum", {x, -x}); }});
}

Array reciprocal(const Array& x) {
  return x.emitter->either(
      {[&] { return map("Reciprocal", {x}); }, [&] { return map("Div", {like(x, 1), x}); }});
}

Array sqrt(const Array& x) {
  return x.emitter->either(
      {[&] { return map("Sqrt", {x}); }, [&] { return map("Pow", {x, like(x, 0.5)}); }});
}

Array where(const Array& condition, const Array& a, const Array& b) {
  return map("Where", {condition, carried_by("Where", a), carried_by("Where", b)}).as(a.dtype);
}

Array reduce(const char* name, const Array& x, const Ints& axes) {
  if (axes.empty()) return x;
  Array y = x.emitter->temporary(x.dtype, collapsed(x.shape, axes));
  std::vector<Argument> arguments{x, axes, int64_t{1}};
  if (name == std::string_view("Sum") || name == std::string_view("Mean")) arguments.emplace_back();
  x.emitter->call(name, std::move(arguments), {y});
  return y;
}

Array sum(const Array& x, const Ints& axes) {
  if (x.count() == 0) return broadcast(like(x, 0), collapsed(x.shape, axes));
  return x.emitter->either(
      {[&] { return reduce("Sum", x, axes); }, [&] { return sum_by_product(x, axes); }});
}

Array mean(const Array& x, const Ints& axes) {
  const auto scaled_sum = [&] {
    return sum(x, axes) * (1.0 / static_cast<double>(count_along(x, axes)));
  };
  if (x.count() == 0) return scaled_sum();
  return x.emitter->either({[&] { return reduce("Mean", x, axes); }, scaled_sum});
}

Array matmul(const Array& a, const Array& b) {
  const auto batch_of = [](const Array& x) { return Shape(x.shape.begin(), x.shape.end() - 2); };
  const auto stacked = [](Shape batch, int64_t rows, int64_t columns) {
    batch.insert(batch.end(), {rows, columns});
    return batch;
  };
  const Shape batch = common_shape(batch_of(a), batch_of(b));
  const int64_t count = count_of(batch);
  const int64_t m = a.shape[a.rank() - 2];
  const int64_t k = a.shape.back();
  const int64_t n = b.shape.back();
  // Gemm has one batch axis, and needs none if every product has the same right side.
  const Array y =
      count_of(batch_of(b)) == 1
          ? batched_product(reshaped(a, {1, count * m, k}), reshaped(b, {1, k, n}))
          : batched_product(reshaped(broadcast(a, stacked(batch, m, k)), {count, m, k}),
                            reshaped(broadcast(b, stacked(batch, k, n)), {count, k, n}));
  return reshaped(y, stacked(batch, m, n));
}

}  // namespace graphkiln::device
