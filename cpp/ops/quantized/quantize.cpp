// Conversions between real numbers and scaled, shifted narrow ones.

#include <algorithm>
#include <limits>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/map_blocks.h"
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

// Finds the indices of the scales of `count` elements, from `first` on.
void find_scales(const AxisSplit& split, int64_t block, int64_t first, int64_t count,
                 int64_t* indices) {
  const int64_t blocks = block > 0 ? (split.length - 1) / block + 1 : 0;
  int64_t outer = first / split.inner / split.length;
  int64_t along = first / split.inner % split.length;
  for (int64_t i = 0, inner = first % split.inner; i < count; inner = 0) {
    const int64_t start = block > 0 ? (outer * blocks + along / block) * split.inner : along;
    for (; inner < split.inner && i < count; ++inner)
      indices[i++] = start + (block > 0 ? inner : 0);
    if (++along == split.length) {
      along = 0;
      ++outer;
    }
  }
}

constexpr int64_t kPiece = 512;

// Converts the input to `Real` a piece at a time, lets `body(values, scale_indices)` change the
// values, and converts them to the output's type.
template <class Real>
void map_scaled(const Call& call, DType precision,
                FunctionRef<void(std::span<Real>, const int64_t*)> body) {
  const Tensor& x = call.in(0);
  const Tensor& y = call.out();
  std::optional<AxisSplit> split;
  if (call.in(1).count() != 1) split.emplace(x.shape, call.axis(1));
  const int64_t block = call.attributes.integer("block_size", 0);
  const bool saturate = call.attributes.flag("saturate", true);
  parallel_ranges(x.count(), 4, [&](int64_t begin, int64_t end) {
    std::array<int64_t, kPiece> indices{};
    std::array<Real, kPiece> values;
    std::array<Real, kPiece> rounded;
    for (int64_t first = begin; first < end; first += kPiece) {
      const int64_t count = std::min(kPiece, end - first);
      if (split) find_scales(*split, block, first, count, indices.data());
      const bool rounds = precision != dtype_of<Real>;
      convert(x.dtype, x.at(first), precision, (rounds ? rounded : values).data(), count);
      if (rounds) convert(precision, rounded.data(), dtype_of<Real>, values.data(), count);
      body(std::span(values).first(count), indices.data());
      convert(dtype_of<Real>, values.data(), y.dtype, y.at(first), count, saturate);
    }
  });
}

Tensor zero_points(const Call& call, DType dtype) {
  return call.has(2) ? converted(call.in(2), dtype) : Tensor::zeros(dtype, call.in(1).shape);
}

// Whether the codes are bytes, and each scale serves all of them or a whole slice.
bool has_plain_bytes(const Call& call, DType codes) {
  return (codes == DType::UInt8 || codes == DType::Int8) &&
         call.attributes.integer("block_size", 0) == 0;
}

// Such scales or their zero points, in a shape that broadcasts to the input's.
Tensor along_axis(const Call& call, const Tensor& values) {
  if (values.count() == 1) return values.reshaped({});
  Shape shape(call.in(0).rank(), 1);
  shape[call.axis(1)] = values.count();
  return values.reshaped(shape);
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
  const Tensor scales = converted(converted(call.in(1), precision), wide);
  const Tensor zeros = zero_points(call, wide);
  if (precision == DType::Float32 && has_plain_bytes(call, y.dtype)) {
    return dispatch<uint8_t, int8_t>(y.dtype, [&]<class Code>() {
      const auto code = [](float x, float scale, float zero) {
        return static_cast<Code>(to_level<float>(x / scale, zero, kLowest<Code>, kHighest<Code>));
      };
      map_blocks<float, float, float>(y, code, call.in(0), along_axis(call, scales),
                                      along_axis(call, zeros));
    });
  }
  dispatch_floats(wide, [&]<class Real>() {
    const auto levels = static_cast<Real>(int64_t{1} << bits_of(y.dtype));
    const Real low = is(y.dtype, Signed) ? -levels / 2 : 0;
    const Real high = low + levels - 1;
    const Real* scale = scales.as<Real>();
    const Real* zero = zeros.as<Real>();
    const bool whole = is(y.dtype, Integers);
    map_scaled<Real>(call, precision, [=](std::span<Real> x, const int64_t* p) {
      for (size_t i = 0; i < x.size(); ++i) x[i] /= scale[p[i]];
      if (precision != wide) {
        std::array<Real, kPiece> rounded;
        convert(wide, x.data(), precision, rounded.data(), std::ssize(x));
        convert(precision, rounded.data(), wide, x.data(), std::ssize(x));
      }
      // Subtracting keeps the sign of a zero.
      for (size_t i = 0; i < x.size(); ++i)
        x[i] = whole ? to_level(x[i], zero[p[i]], low, high) : x[i] - (0 - zero[p[i]]);
    });
  });
}

void dequantize(Call& call) {
  const Tensor scales = converted(call.in(1), DType::Float32);
  const Tensor zeros = zero_points(call, DType::Float32);
  if (has_plain_bytes(call, call.in(0).dtype)) {
    return dispatch<uint8_t, int8_t>(call.in(0).dtype, [&]<class Code>() {
      const auto real = [](Code x, float scale, float zero) {
        return (static_cast<float>(x) - zero) * scale;
      };
      map_blocks<Code, float, float>(call.out(), real, call.in(0), along_axis(call, scales),
                                     along_axis(call, zeros));
    });
  }
  const float* scale = scales.as<float>();
  const float* zero = zeros.as<float>();
  map_scaled<float>(call, DType::Float32, [=](std::span<float> x, const int64_t* p) {
    for (size_t i = 0; i < x.size(); ++i) x[i] = (x[i] - zero[p[i]]) * scale[p[i]];
  });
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
     .flags = KeepsLayout,
     .infer = infer_quantize,
     .kernel = quantize},
    {.name = "DequantizeLinear",
     .inputs = {2, 3},
     .types = Numbers,
     .flags = KeepsLayout,
     .infer = infer_dequantize,
     .kernel = dequantize},
    {.name = "DynamicQuantizeLinear",
     .outputs = {1, 3},
     .types = Floats,
     .flags = KeepsLayout,
     .infer = infer_dynamic_quantize,
     .kernel = dynamic_quantize},
    {.name = "com.microsoft.QuantizeLinear", .inputs = {2, 3}, .expand = expand_as_standard},
    {.name = "com.microsoft.DequantizeLinear", .inputs = {2, 3}, .expand = expand_as_standard},
};

}  // namespace
}  // namespace graphkiln
