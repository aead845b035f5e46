// Conversions to and from scaled integers.

#include <cmath>

#include "backends/device/lowering.h"

namespace graphkiln::device {
namespace {

// A scale or a zero point in float32, shaped to broadcast against the data.
Array parameter(Emitter& e, size_t input) {
  Array given = cast(e.in(input), DType::Float32);
  if (given.count() == 1) return reshaped(given, {});
  const size_t axis = e.axis(1);
  const Shape data = e.shape(0);
  if (const int64_t block = e.attributes.integer("block_size", 0); block > 0) {
    if (e.rehearsing()) return given;
    Ints blocks = axes_between(0, data[axis]);
    for (int64_t& index : blocks) index /= block;
    return take(given, axis, blocks);
  }
  Shape shape(data.size() - axis, 1);
  shape[0] = given.count();
  return reshaped(given, shape);
}

void dequantize(Emitter& e) {
  const Array x = cast(e.in(0), DType::Float32);
  e.give((e.has(2) ? x - parameter(e, 2) : x) * parameter(e, 1));
}

void quantize(Emitter& e) {
  const DType dtype = e.output_type();
  const bool in_float32 =
      e.fact(1).dtype == DType::Float32 && e.attributes.integer("precision", 0) <= 1;
  if (!in_float32 || !is(dtype, Integers) || bits_of(dtype) > 16) {
    unsupported("a device quantizes only in float32, and to integers of up to 16 bits");
  }
  const double levels = std::ldexp(1, bits_of(dtype));
  const double low = is(dtype, Signed) ? -levels / 2 : 0;
  // A product by the reciprocal would round some halves the other way.
  Array y = map("Round", {map("Div", {cast(e.in(0), DType::Float32), parameter(e, 1)})});
  if (e.has(2)) y = y + parameter(e, 2);
  y = where(less(like(y, low), y), y, like(y, low));  // NaN too becomes the lowest
  e.give(map("Minimum", {y, like(y, low + levels - 1)}));
}

const Lowerings registered{
    {"DequantizeLinear", dequantize},
    {"QuantizeLinear", quantize},
};

}  // namespace
}  // namespace graphkiln::device
