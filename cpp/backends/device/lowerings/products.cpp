// Matrix products.

#include "backends/device/fusion.h"
#include "backends/device/lowering.h"

namespace graphkiln::device {
namespace {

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

void integer_product(Emitter& e) {
  const auto centred = [&](size_t input) {
    const Array x = cast(operand(e, input), DType::Float32);
    // The zero points of the left operand belong to its rows, even when they come as a vector.
    return e.has(input + 2) ? x - as_matrices(cast(e.in(input + 2), x.dtype), 1 - input) : x;
  };
  const Array a = centred(0);
  e.give(exact_matmul(a, centred(1)));
}

const Lowerings registered{
    {"MatMul", matrix_product},
    {kAddmm, product_plus_term},
    {"MatMulInteger", integer_product},
};

}  // namespace
}  // namespace graphkiln::device
