// Conversions to and from scaled integers.

#include <cmath>

#include "backends/device/lowering.h"
#include "base/tensor/convert.h"
#include "ops/quantized/matmul_nbits.h"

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

// The nearest level, counted from `zero` if there is one. NaN becomes the lowest.
Array to_level(const Array& x, const Array& scale, const Array& zero, double low, double high) {
  // A product by the reciprocal would round some halves the other way.
  Array y = map("Round", {map("Div", {x, scale})});
  if (zero) y = y + zero;
  return clamp(where(less(like(y, low), y), y, like(y, low)), -INFINITY, high);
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
  const Array x = cast(e.in(0), DType::Float32);
  const Array scale = parameter(e, 1);
  e.give(to_level(x, scale, e.has(2) ? parameter(e, 2) : Array{}, low, low + levels - 1));
}

void dynamic_quantize(Emitter& e) {
  const Array x = cast(e.in(0), DType::Float32);
  const Array all = x.count() > 0 ? reshaped(x, {x.count()}) : reshaped(like(x, 0), {1});
  const Array below = relu(-reduce("Amin", all, {0}));
  const Array range = relu(reduce("Amax", all, {0})) + below;
  const Array step = map("Div", {range, like(x, 255)});
  const Array scale = reshaped(where(equal(range, like(x, 0)), like(x, 1), step), {});
  const Array zero = to_level(reshaped(below, {}), scale, {}, 0, 255);
  e.give(to_level(x, scale, zero, 0, 255));
  e.give(scale, 1);
  e.give(zero, 2);
}

// The codes in each uint8, lowest first, as numbers along the last axis. Other types hold one each.
Array unpacked(const Array& bytes, int64_t bits, DType dtype) {
  if (bits == 8 || bytes.dtype != DType::UInt8) return cast(bytes, dtype);
  const int64_t per_byte = 8 / bits;
  const Tensor codes = Tensor::empty(DType::Float32, {256, per_byte});
  for (int byte = 0; byte < 256; ++byte) {
    const auto value = static_cast<uint8_t>(byte);
    unpack_codes(&value, bits, codes.span<float>().subspan(byte * per_byte, per_byte));
  }
  const Array rows = reshaped(cast(dense(bytes), DType::Int64), {bytes.count()});
  Shape shape = bytes.shape;
  shape.back() *= per_byte;
  return reshaped(take(bytes.emitter->constant(converted(codes, dtype)), 0, rows), shape);
}

// Expands rows of codes, which have a scale and perhaps a zero point for each block.
Array expanded_rows(const Array& bytes, const Array& scales, const Array& zeros, int64_t bits,
                    int64_t block, int64_t length) {
  const int64_t rows = scales.shape[0];
  const int64_t blocks = scales.shape[1];
  Array codes = unpacked(bytes, bits, scales.dtype);
  if (codes.shape[1] < blocks * block)
    codes = padded(codes, {0, 0}, {0, blocks * block - codes.shape[1]}, like(codes, 0));
  Array zero = like(codes, bytes.dtype == DType::UInt8 ? 1 << (bits - 1) : 0);
  if (zeros)
    zero = reshaped(slice(unpacked(zeros, bits, codes.dtype), 1, 0, blocks), {rows, blocks, 1});
  const Array y =
      (reshaped(codes, {rows, blocks, block}) - zero) * reshaped(scales, {rows, blocks, 1});
  return slice(reshaped(y, {rows, blocks * block}), 1, 0, length);
}

// The weights are expanded in each run, unless the rule "expand-weights" has done that at load.
void matmul_nbits(Emitter& e) {
  if (e.has(4)) unsupported("a device does not take MatMulNBits's g_idx");
  if (e.fact(1).dtype != DType::UInt8) unsupported("a device needs its weights packed in uint8");
  const int64_t depth = e.attributes.get<int64_t>("K");
  const int64_t columns = e.attributes.get<int64_t>("N");
  const Array a = e.in(0);
  if (depth == 0 || columns == 0) return e.give(broadcast(like(a, 0), e.output_shape()));
  const auto by_column = [&](const Array& x) {
    return reshaped(x, {columns, x.count() / columns});
  };
  const Array bytes = by_column(e.in_own_type(1));
  const Array scales = by_column(cast(e.in(2), a.dtype));
  const Array zeros = e.has(3) ? by_column(e.in_own_type(3)) : Array{};
  const Array weights = expanded_rows(bytes, scales, zeros, e.attributes.integer("bits", 4),
                                      e.attributes.get<int64_t>("block_size"), depth);
  e.give(matmul(reshaped(a, {a.count() / depth, depth}), transposed(weights, {1, 0})));
}

// An index out of range gives zeros, so nothing has to be checked on the host.
void gather_block_quantized(Emitter& e) {
  const Shape shape = to_shape(e.dims(0));
  const auto axis = [&](std::string_view name, int64_t fallback) {
    return normalize_axis(e.attributes.integer(name, fallback), shape.size());
  };
  if (!is(e.fact(0).dtype, Integers) || shape.size() < 2 || axis("gather_axis", 0) != 0 ||
      axis("quantize_axis", 1) + 1 != shape.size()) {
    unsupported("a device gathers only along the first axis, of integers quantized along the last");
  }
  const int64_t entries = shape[0];
  if (count_of(shape) == 0) return e.give(broadcast(like(e.in(2), 0), e.output_shape()));
  const Array given = cast(e.in(1), DType::Int64);
  const Array indices = dense(reshaped(given, {given.count()}));
  const auto number = [&](int64_t n) { return like(indices, static_cast<double>(n)); };
  const Array counted = where(less(indices, number(0)), indices + number(entries), indices);
  const Array rows = clamp(counted, 0, static_cast<double>(entries - 1));
  const auto picked = [&](size_t input) {
    const Array y = take(e.in_own_type(input), 0, rows);
    return reshaped(y, {y.count() / y.shape.back(), y.shape.back()});
  };
  const int64_t bits = e.attributes.integer("bits", 4);
  const int64_t per_element = e.fact(0).dtype == DType::UInt8 ? 8 / bits : 1;
  const int64_t length = shape.back() * per_element;
  const Array bytes = picked(0);
  const Array scales = picked(2);
  const Array y = expanded_rows(bytes, scales, e.has(3) ? picked(3) : Array{}, bits,
                                std::min(e.attributes.integer("block_size", 128), length), length);
  const Array slices = reshaped(y, {rows.count(), count_of(shape) / entries * per_element});
  e.give(where(reshaped(equal(rows, counted), {rows.count(), 1}), slices, like(y, 0)));
}

const Lowerings registered{
    {"DequantizeLinear", dequantize},
    {"QuantizeLinear", quantize},
    {"DynamicQuantizeLinear", dynamic_quantize},
    {"com.microsoft.MatMulNBits", matmul_nbits},
    {"com.microsoft.GatherBlockQuantized", gather_block_quantized},
};

}  // namespace
}  // namespace graphkiln::device
