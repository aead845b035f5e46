// Conversions between real numbers and scaled, shifted narrow ones.

#include <algorithm>
#include <limits>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/scalar_math.h"

namespace graphkiln {
namespace {

// The type that an attribute names, where zero stands for none.
DType type_attribute(const Attributes& attributes, std::string_view name, DType fallback) {
  const int64_t code = attributes.integer(name, 0);
  return code == 0 ? fallback : dtype_from_onnx(code);
}

bool may_equal(const Dims& a, const Dims& b) {
  return std::ranges::equal(a, b, [](const Dim& x, const Dim& y) { return !differ(x, y); });
}

void check_scale_shape(Inference& rule) {
  const Dims& scale = rule.shape(1);
  const int64_t block = rule.attributes.integer("block_size", 0);
  require(block >= 0, "block_size is negative");
  const bool single = !differ(product(scale), 1);
  if (rule.has(2)) {
    const bool both_single = single && !differ(product(rule.shape(2)), 1);
    require(both_single || may_equal(scale, rule.shape(2)), "its scale has shape ", scale,
            ", but its zero point ", rule.shape(2));
  }
  if (single) return;
  Dims expected = rule.shape(0);
  const size_t axis = rule.axis(1);
  if (block == 0) {
    expected = Dims{Dim(expected[axis])};
  } else {
    expected[axis] = (expected[axis] - 1) / block + 1;
  }
  require(may_equal(scale, expected), "its scale has shape ", scale, " instead of ", expected);
}

void infer_quantize(Inference& rule) {
  const DType dtype =
      type_attribute(rule.attributes, "output_dtype", rule.has(2) ? rule.dtype(2) : DType::UInt8);
  rule.set_type(0, dtype);
  infer_same_shape(rule);
  rule.expect(1, Numbers);
  require(!rule.has(2) || rule.dtype(2) == dtype || rule.dtype(2) == DType::Undefined,
          "output_dtype is not the type of its zero point");
  require(dtype == DType::Undefined || (is(dtype, Numbers) && bits_of(dtype) <= 32),
          "cannot quantize to ", dtype);
  check_scale_shape(rule);
}

void infer_dequantize(Inference& rule) {
  rule.set_type(0, type_attribute(rule.attributes, "output_dtype", rule.dtype(1)));
  infer_same_shape(rule);
  rule.expect(1, Floats);
  rule.expect_same_types(0, 2);
  const DType dtype = rule.out().dtype;
  require(dtype == DType::Undefined || is(dtype, Floats), "cannot dequantize to ", dtype);
  check_scale_shape(rule);
}

// Calls `body(element, parameter)` with the index of each element and that of its scale.
void for_each_scaled(const Call& call, auto body) {
  const Tensor& x = call.in(0);
  if (call.in(1).count() == 1) {
    return parallel_ranges(x.count(), 4, [&](int64_t begin, int64_t end) {
      const auto local = body;  // stores through a byte pointer cannot alias a copy
      for (int64_t i = begin; i < end; ++i) local(i, 0);
    });
  }
  const AxisSplit split(x.shape, call.axis(1));
  const int64_t block = call.attributes.integer("block_size", 0);
  const int64_t blocks = block > 0 ? (split.length - 1) / block + 1 : 0;
  const int64_t step = block > 0 ? 1 : 0;
  parallel_ranges(split.outer * split.length, 4 * split.inner, [&](int64_t begin, int64_t end) {
    int64_t outer = begin / split.length;
    int64_t along = begin % split.length;
    for (int64_t row = begin; row < end; ++row) {
      const int64_t first = block > 0 ? (outer * blocks + along / block) * split.inner : along;
      cancellable_for(split.inner,
                      [&](int64_t i) { body(row * split.inner + i, first + i * step); });
      if (++along == split.length) {
        along = 0;
        ++outer;
      }
    }
  });
}

Tensor zero_points(const Call& call, DType dtype) {
  return call.has(2) ? converted(call.in(2), dtype) : Tensor::zeros(dtype, call.in(1).shape);
}

// Rounds to even and saturates. A NaN gives `low`, as in ONNX Runtime.
template <class Real>
Real to_level(Real quotient, Real zero, Real low, Real high) {
  // Adding this leaves no room for a fraction.
  constexpr Real shift = 1.5 / std::numeric_limits<Real>::epsilon();
  const Real bounded = std::min(high - zero, std::max(low - zero, quotient));
  return (bounded + shift) - shift + zero;
}

// The type in which the division is done.
DType precision_of(const Call& call) {
  const DType precision = type_attribute(call.attributes, "precision", call.in(1).dtype);
  if (is(precision, Integers) || bits_of(call.out().dtype) == 32) return DType::Float64;
  return bits_of(precision) < 16 ? DType::Float32 : precision;
}

void quantize(Call& call) {
  const Tensor& y = call.out();
  const DType precision = precision_of(call);
  const DType wide = widened(precision);
  const Tensor x = converted(converted(call.in(0), precision), wide);
  const Tensor scales = converted(converted(call.in(1), precision), wide);
  const Tensor zeros = zero_points(call, wide);
  dispatch_floats(wide, [&]<class Real>() {
    const auto levels = static_cast<Real>(int64_t{1} << bits_of(y.dtype));
    const Real low = is(y.dtype, Signed) ? -levels / 2 : 0;
    const Real high = low + levels - 1;
    const Real* from = x.as<Real>();
    const Real* scale = scales.as<Real>();
    const Real* zero = zeros.as<Real>();
    if (precision == wide && is(y.dtype, Integers) && bits_of(y.dtype) == 8) {
      return for_each_scaled(call, [=, to = static_cast<uint8_t*>(y.data)](int64_t i, int64_t p) {
        to[i] = static_cast<int>(to_level(from[i] / scale[p], zero[p], low, high));
      });
    }
    Tensor result = Tensor::empty(wide, x.shape);
    Real* to = result.as<Real>();
    for_each_scaled(call, [=](int64_t i, int64_t p) { to[i] = from[i] / scale[p]; });
    if (precision != wide) convert(converted(result, precision), result);
    for_each_scaled(call, [=, whole = is(y.dtype, Integers)](int64_t i, int64_t p) {
      // Subtracting keeps the sign of a zero.
      to[i] = whole ? to_level(to[i], zero[p], low, high) : to[i] - (0 - zero[p]);
    });
    convert(result, y, call.attributes.flag("saturate", true));
  });
}

void dequantize(Call& call) {
  const Tensor& y = call.out();
  const Tensor result = y.dtype == DType::Float32 ? y : Tensor::empty(DType::Float32, y.shape);
  convert(call.in(0), result);
  const Tensor scales = converted(call.in(1), DType::Float32);
  const Tensor zeros = zero_points(call, DType::Float32);
  for_each_scaled(call,
                  [to = result.as<float>(), scale = scales.as<float>(), zero = zeros.as<float>()](
                      int64_t i, int64_t p) { to[i] = (to[i] - zero[p]) * scale[p]; });
  if (result.data != y.data) convert(result, y);
}

void infer_dynamic_quantize(Inference& rule) {
  rule.set_type(0, DType::UInt8);
  rule.set_type(1, DType::Float32);
  rule.set_type(2, DType::UInt8);
  infer_same_shape(rule);
  rule.set_shape(1, {});
  rule.set_shape(2, {});
}

void dynamic_quantize(Call& call) {
  const Tensor input = converted(call.in(0), DType::Float32);
  const std::span<const float> x = input.span<float>();
  float least = 0;
  float most = 0;
  cancellable_for(std::ssize(x), [&](int64_t i) {
    least = std::min(least, x[i]);
    most = larger(most, x[i]);
  });
  const float scale = least == most ? 1 : (most - least) / 255;
  const float zero = to_level(-least / scale, 0.0F, 0.0F, 255.0F);
  auto* y = call.out().as<uint8_t>();
  parallel_ranges(input.count(), 4, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      y[i] = static_cast<uint8_t>(to_level(x[i] / scale, zero, 0.0F, 255.0F));
  });
  if (call.output_count() > 1) *call.out(1).as<float>() = scale;
  if (call.output_count() > 2) *call.out(2).as<uint8_t>() = static_cast<uint8_t>(zero);
}

// ONNX Runtime's own versions only admitted more types before the standard did.
void expand_as_standard(Builder& b) {
  b.replace(b.op(b.node.type.substr(b.node.type.rfind('.') + 1), b.node.inputs, b.attributes));
}

const Operators registered{
    {.name = "QuantizeLinear",
     .inputs = {2, 3},
     .types = Numbers,
     .infer = infer_quantize,
     .kernel = quantize},
    {.name = "DequantizeLinear",
     .inputs = {2, 3},
     .types = Numbers,
     .infer = infer_dequantize,
     .kernel = dequantize},
    {.name = "DynamicQuantizeLinear",
     .outputs = {1, 3},
     .types = Floats,
     .infer = infer_dynamic_quantize,
     .kernel = dynamic_quantize},
    {.name = "com.microsoft.QuantizeLinear", .inputs = {2, 3}, .expand = expand_as_standard},
    {.name = "com.microsoft.DequantizeLinear", .inputs = {2, 3}, .expand = expand_as_standard},
};

}  // namespace
}  // namespace graphkiln
