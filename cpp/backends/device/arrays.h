// Moving and computing with arrays. Each function emits operators, and falls back on others where
// the device lacks the obvious one. Operands broadcast, and have one type.
#pragma once

#include "backends/device/emitter.h"

namespace graphkiln::device {

void copy(const Array& from, const Array& to);
// Without gaps, with its axes in `order` from outermost to innermost; row-major by default.
Array dense(const Array& x, const Ints& order = {});
Array transposed(const Array& x, const Ints& permutation);
// Without negative strides, which no operator takes.
Array forwards(const Array& x);
Array reshaped(const Array& x, const Shape& shape);
Array broadcast(const Array& x, const Shape& shape);
Array reversed(const Array& x, size_t axis);
Array slice(const Array& x, size_t axis, int64_t start, int64_t length);
// `x` with `fill` around it. Negative pads cut.
Array padded(const Array& x, const Ints& before, const Ints& after, const Array& fill);
// The slices of `x` along an axis at a list of valid indices.
Array take(const Array& x, size_t axis, const Array& indices);
Array take(const Array& x, size_t axis, const Ints& indices);
// `x` as any type of its size that an operator which only moves elements can take.
Array carried_by(const char* name, const Array& x);

// An element-wise operator. `options` follow the operands. The result is laid out like the first
// operand that is not broadcast, so that a channel-last region stays so.
Array map(const char* name, const std::vector<Array>& operands, std::vector<Argument> options = {},
          DType result = DType::Undefined);
// The same into given elements, which may be an operand's own.
void map_into(const Array& y, const char* name, const std::vector<Array>& operands,
              std::vector<Argument> options = {});
// A float must be within the range of an integer type.
Array cast(const Array& x, DType dtype);
// In float32 if it is a shorter float, and the device can convert it.
Array wide(const Array& x);
Array like(const Array& x, double number);  // a scalar of the same type

Array operator-(const Array& x);
Array operator+(const Array& a, const Array& b);
Array operator-(const Array& a, const Array& b);
Array operator*(const Array& a, const Array& b);
Array operator/(const Array& a, const Array& b);  // of floats
inline Array operator+(const Array& a, double b) { return a + like(a, b); }
inline Array operator*(const Array& a, double b) { return b == 1 ? a : a * like(a, b); }
inline Array exp(const Array& x) { return map("Exp", {x}); }
inline Array log(const Array& x) { return map("Log", {x}); }
Array abs(const Array& x);
Array reciprocal(const Array& x);
Array sqrt(const Array& x);
Array relu(const Array& x);
Array sigmoid(const Array& x);
Array clamp(const Array& x, double low, double high);
// a * b + c. The second form adds to `total` in place.
Array multiply_add(const Array& a, const Array& b, const Array& c);
void accumulate(const Array& total, const Array& a, const Array& b);

inline Array equal(const Array& a, const Array& b) { return map("Eq", {a, b}, {}, DType::UInt8); }
inline Array less(const Array& a, const Array& b) { return map("Lt", {a, b}, {}, DType::UInt8); }
inline Array negation(const Array& flags) { return like(flags, 1) - flags; }
Array where(const Array& condition, const Array& a, const Array& b);

// These keep the reduced axes, with size one.
Array reduce(const char* name, const Array& x, const Ints& axes);
Array sum(const Array& x, const Ints& axes);
Array mean(const Array& x, const Ints& axes);

// The matrix product of the last two axes.
Array matmul(const Array& a, const Array& b);
// The same in int32, of differences of bytes that are given in float32. No device has a product of
// integers that is wide enough.
Array exact_matmul(const Array& a, const Array& b);
// The product of two matrices, plus a term that broadcasts to it, if there is one.
Array addmm(const Array& a, const Array& b, const Array& term);

Shape common_shape(Shape a, Shape b);
Shape collapsed(Shape shape, const Ints& axes);
Ints axes_between(size_t begin, size_t end);

}  // namespace graphkiln::device
