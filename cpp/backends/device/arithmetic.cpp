// The functions of arrays.h that compute.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/device/arrays.h"
#include "base/tensor/convert.h"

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
  const int64_t products = count_of(shape) * a.shape[2];
  const auto by_gemm = [&] {
    if (!is(a.dtype, Floats)) return Array{};
    Array y = e.temporary(a.dtype, shape);
    const auto [left, flips_left] = gemm_operand(a);
    const auto [right, flips_right] = gemm_operand(b);
    const auto plain = [&](const Array& x) {
      return shape[0] == 1 ? x.with(Layout::dense({x.shape[1], x.shape[2]})) : x;
    };
    e.call("Gemm", {plain(left), plain(right), {}, 1.0, 0.0, flips_left, flips_right}, {plain(y)},
           products);
    return y;
  };
  const auto by_matmul = [&] {
    Array y = e.temporary(a.dtype, shape);
    e.call("Matmul", {a, b}, {y}, products);
    return y;
  };
  // A processor without 16-bit arithmetic is dozens of times faster so.
  const auto in_float32 = [&] {
    if (!is(a.dtype, Floats) || bits_of(a.dtype) != 16) return Array{};
    return cast(batched_product(cast(a, DType::Float32), cast(b, DType::Float32)), a.dtype);
  };
  return e.fastest("product", {a, b}, {by_gemm, by_matmul, in_float32}, products);
}

// The order in memory of the first operand that has all of `shape`.
Ints order_among(const std::vector<Array>& operands, const Shape& shape) {
  for (const Array& x : operands) {
    bool whole = x.shape == shape;
    for (size_t axis = 0; whole && axis < x.rank(); ++axis)
      whole = shape[axis] == 1 || x.strides[axis] != 0;
    if (whole) return x.is_dense() ? Ints{} : x.order();
  }
  return {};
}

// ATen converts the terms of a sum to the type of its result, whatever that is.
Array cast_by_sum(const Array& x, DType dtype) {
  Array y = x.emitter->temporary(dtype, x.shape);
  const Shape column{x.count(), 1};
  x.emitter->call("Sum", {reshaped(x, column), Ints{1}, int64_t{1}, {}}, {reshaped(y, column)});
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

// No device has a type of under 8 bits or a float of 8, but each is a byte that can be looked up.
Array cast_by_table(const Array& x, DType dtype) {
  Tensor codes = Tensor::empty(DType::UInt8, {256});
  std::iota(codes.as<uint8_t>(), codes.as<uint8_t>() + 256, 0);
  codes.dtype = x.dtype;
  const Array rows = dense(reshaped(cast(x.as(DType::UInt8), DType::Int64), {x.count()}));
  return reshaped(take(x.emitter->constant(converted(codes, dtype)), 0, rows), x.shape);
}

bool is_coded(DType dtype) {
  return is(dtype, Numbers) && bits_of(dtype) < (is(dtype, Floats) ? 16 : 8);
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
  if (result == DType::Undefined) result = operands.back().dtype;
  Array y = operands[0].emitter->temporary(result, shape, order_among(operands, shape));
  map_into(y, name, operands, std::move(options));
  return y;
}

void map_into(const Array& y, const char* name, const std::vector<Array>& operands,
              std::vector<Argument> options) {
  // Not every kernel broadcasts, but all follow strides of zero.
  const Ints order = y.order();
  std::vector<Layout> layouts;
  for (const Array& x : operands) layouts.push_back(broadcast(x, y.shape).transposed(order));
  layouts.push_back(y.transposed(order));
  coalesce(layouts);
  for (size_t i = operands.size(); i-- > 0;) {
    options.insert(options.begin(), operands[i].with(layouts[i]));
  }
  y.emitter->call(name, options, {y.with(layouts.back())});
}

Array like(const Array& x, double number) { return x.emitter->scalar(number, x.dtype); }

Array cast(const Array& x, DType dtype) {
  if (x.dtype == dtype) return x;
  if (is_coded(x.dtype) && !is_coded(dtype)) return cast_by_table(x, dtype);
  // Only the CPU and Ascend have Cast, and Add and Mul assert equal types. Other operators of ATen
  // round to a float result of any type. A sum loses a zero's sign, so floats do not use it.
  const auto by_maximum = [&] { return map("Maximum", {x, x}, {}, dtype); };
  const auto by_sum = [&] { return cast_by_sum(x, dtype); };
  return x.emitter->fastest(cat("cast to ", dtype), {x},
                            {[&] { return map("Cast", {x}, {}, dtype); }, by_maximum, by_sum});
}

Array wide(const Array& x) {
  if (!is(x.dtype, Floats) || widened(x.dtype) == x.dtype) return x;
  return x.emitter->either({[&] { return cast(x, widened(x.dtype)); }, [&] { return x; }});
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

Array relu(const Array& x) {
  return x.emitter->either(
      {[&] { return map("Relu", {x}); }, [&] { return map("Maximum", {x, like(x, 0)}); }});
}

Array sigmoid(const Array& x) {
  return x.emitter->either(
      {[&] { return map("Sigmoid", {x}); }, [&] { return reciprocal(exp(-x) + 1); }});
}

Array clamp(const Array& x, double low, double high) {
  if (low == 0 && high == INFINITY) return relu(x);
  const auto in_one = [&] {
    return x.emitter->can("Clamp", x.dtype) ? map("Clamp", {x}, {low, high}) : Array{};
  };
  const auto in_two = [&] {
    const Array y = low == -INFINITY ? x : low == 0 ? relu(x) : map("Maximum", {x, like(x, low)});
    return high < INFINITY ? map("Minimum", {y, like(x, high)}) : y;
  };
  // Negating would wrap an unsigned or least integer, and subtracting would make NaN of infinity.
  const auto by_relu = [&] {
    if (low > -INFINITY || high != 0) return Array{};
    return is(x.dtype, Floats) ? -relu(-x) : x - relu(x);
  };
  return x.emitter->either({in_one, by_relu, in_two});
}

Array multiply_add(const Array& a, const Array& b, const Array& c) {
  return a.emitter->can("Addcmul", a.dtype) ? map("Addcmul", {c, a, b}, {1.0}) : a * b + c;
}

void accumulate(const Array& total, const Array& a, const Array& b) {
  if (a.emitter->can("Addcmul", a.dtype)) return map_into(total, "Addcmul", {total, a, b}, {1.0});
  map_into(total, "Add", {total, a * b});
}

Array where(const Array& condition, const Array& a, const Array& b) {
  return map("Where", {condition, carried_by("Where", a), carried_by("Where", b)}).as(a.dtype);
}

Array reduce(const char* name, const Array& x, const Ints& axes) {
  if (axes.empty()) return x;
  Array y = x.emitter->temporary(x.dtype, collapsed(x.shape, axes));
  std::vector<Argument> arguments{x, axes, int64_t{1}};
  if (name == std::string_view("Sum") || name == std::string_view("Mean")) arguments.emplace_back();
  x.emitter->call(name, arguments, {y});
  return y;
}

Array sum(const Array& x, const Ints& axes) {
  if (x.count() == 0) return broadcast(like(x, 0), collapsed(x.shape, axes));
  return x.emitter->either(
      {[&] { return reduce("Sum", x, axes); }, [&] { return sum_by_product(x, axes); }});
}

Array mean(const Array& x, const Ints& axes) {
  const auto scaled_sum = [&] {
    const double share = 1.0 / static_cast<double>(count_along(x, axes));
    return cast(sum(wide(x), axes) * share, x.dtype);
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

Array exact_matmul(const Array& a, const Array& b) {
  constexpr int64_t kExactTerms = 256;  // float32 holds any sum of this many
  const int64_t depth = a.shape.back();
  const auto part = [&](int64_t first) {
    const int64_t count = std::min(kExactTerms, depth - first);
    return cast(matmul(slice(a, a.rank() - 1, first, count), slice(b, b.rank() - 2, first, count)),
                DType::Int32);
  };
  Array total = part(0);
  if (a.emitter->rehearsing()) return total + total;
  for (int64_t first = kExactTerms; first < depth; first += kExactTerms)
    total = total + part(first);
  return total;
}

Array addmm(const Array& a, const Array& b, const Array& term) {
  if (!term) return matmul(a, b);
  Emitter& e = *a.emitter;
  const Shape shape{a.shape[0], b.shape[1]};
  const int64_t products = count_of(shape) * a.shape[1];
  const auto call = [&](const char* name, FunctionRef<std::vector<Argument>()> arguments) {
    if (!e.can(name, a.dtype) || a.shape[1] == 0) return Array{};
    Array y = e.temporary(a.dtype, shape);
    e.call(name, arguments(), {y}, products);
    return y;
  };
  const auto by_addmm = [&] {
    return call("Addmm",
                [&] { return std::vector<Argument>{broadcast(term, shape), a, b, 1.0, 1.0}; });
  };
  const auto by_linear = [&] {
    if (term.shape != Shape{shape[1]}) return Array{};
    return call("Linear", [&] {
      return std::vector<Argument>{dense(a), transposed(b, {1, 0}), dense(term)};
    });
  };
  return e.fastest("addmm", {a, b, term},
                   {by_addmm, by_linear, [&] { return matmul(a, b) + term; }}, products);
}

}  // namespace graphkiln::device
