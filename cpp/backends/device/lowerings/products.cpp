// Matrix products.

#include "backends/device/fusion.h"
#include "backends/device/lowering.h"

namespace graphkiln::device {
namespace {

// This many products of two differences of bytes have a sum that float32 holds exactly.
constexpr int64_t kExactTerms = 256;

// A vector stands for one row on the left, and for one column on the right.
Array as_matrices(const Array& x, size_t operand) {
  if (x.rank() != 1) return x;
  return reshaped(x, operand == 0 ? Shape{1, x.count()} : Shape{x.count(), 1});
}

Array operand(Emitter& e, size_t input) {
  e.dims(input);
  return as_matrices(e.in(input), input);
}

void matrix_product(Emitter& e) {
  const Array a = operand(e, 0);
  e.give(matmul(a, operand(e, 1)));
}

void product_plus_term(Emitter& e) {
  const Array a = operand(e, 0);
  const Array b = e.in(1);
  const Array term = e.in(2);
  Shape shape = a.shape;
  shape.back() = b.shape[1];
  if (common_shape(shape, term.shape) != shape) return e.give(matmul(a, b) + term);
  const int64_t rows = count_of(std::span(shape).first(shape.size() - 1));
  const Array terms =
      term.rank() <= 1 ? term : reshaped(broadcast(term, shape), {rows, b.shape[1]});
  e.give(addmm(reshaped(a, {rows, a.shape.back()}), b, terms));
}

// No device has a product of integers that is both exact and wide, but floats can be.
void integer_product(Emitter& e) {
  const auto centred = [&](size_t input) {
    const Array x = cast(operand(e, input), DType::Float32);
    // The zero points of the left operand belong to its rows, even when they come as a vector.
    return e.has(input + 2) ? x - as_matrices(cast(e.in(input + 2), x.dtype), 1 - input) : x;
  };
  const Array a = centred(0);
  const Array b = centred(1);
  const int64_t depth = a.shape.back();
  const auto part = [&](int64_t first) {
    const int64_t count = std::min(kExactTerms, depth - first);
    return cast(matmul(slice(a, a.rank() - 1, first, count), slice(b, b.rank() - 2, first, count)),
                DType::Int32);
  };
  Array total = part(0);
  if (e.rehearsing()) return e.give(total + total);
  for (int64_t first = kExactTerms; first < depth; first += kExactTerms)
    total = total + part(first);
  e.give(total);
}

const Lowerings registered{
    {"MatMul", matrix_product},
    {kAddmm, product_plus_term},
    {"MatMulInteger", integer_product},
};

}  // namespace
}  // namespace graphkiln::device
