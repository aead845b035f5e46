#include "base/tensor/convert.h"

#include <array>
#include <cmath>

#include "base/simd_for.h"
#include "base/system/thread_pool.h"
#include "base/tensor/copy.h"
#include "base/tensor/minifloat.h"

namespace graphkiln {
namespace {

constexpr int64_t kChunk = 512;

template <class To, class From>
To cast(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                !std::is_same_v<To, bool>) {
    if (std::abs(value) < 0x1p63) [[likely]]
      return static_cast<To>(static_cast<int64_t>(value));
    // Out of range is undefined in both ONNX and C++; pick one answer for every machine.
    if (value >= 0x1p63 && value < 0x1p64) return static_cast<To>(static_cast<uint64_t>(value));
    return static_cast<To>(INT64_MIN);
  } else {
    return static_cast<To>(value);
  }
}

bool is_native(DType dtype) {
  return is(dtype, Floats) ? bits_of(dtype) >= 32 : bits_of(dtype) >= 8;
}

void dispatch_native(DType dtype, auto&& body) {
  dispatch<float, double, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
           bool>(dtype, body);
}

template <class Wide>
void read(DType dtype, const void* from, Wide* to, int64_t count) {
  const auto* bytes = static_cast<const uint8_t*>(from);
  if (is_native(dtype)) {
    dispatch_native(dtype, [&]<class T>() {
      simd_for(count, [=](int64_t i) { to[i] = cast<Wide>(static_cast<const T*>(from)[i]); });
    });
  } else if (is(dtype, Integers)) {
    const int range = 1 << bits_of(dtype);
    const int sign = is(dtype, Signed) ? range / 2 : 0;
    for (int64_t i = 0; i < count; ++i)
      to[i] = cast<Wide>(((bytes[i] & (range - 1)) ^ sign) - sign);
  } else if constexpr (std::is_same_v<Wide, double>) {
    decode_minifloats(dtype, from, to, count);
  }
}

template <class Wide>
void write(DType dtype, const Wide* from, void* to, int64_t count, bool saturate) {
  if (is_native(dtype)) {
    dispatch_native(dtype, [&]<class T>() {
      simd_for(count, [=](int64_t i) { static_cast<T*>(to)[i] = cast<T>(from[i]); });
    });
  } else if (is(dtype, Integers)) {
    const int range = 1 << bits_of(dtype);
    const int lowest = is(dtype, Signed) ? -range / 2 : 0;
    for (int64_t i = 0; i < count; ++i) {
      // A float out of range is undefined in ONNX. It gives zero, as in ml_dtypes.
      const auto value = cast<int64_t>(from[i]);
      const bool fits = std::is_integral_v<Wide> || (value >= lowest && value < lowest + range);
      static_cast<uint8_t*>(to)[i] = fits ? value & (range - 1) : 0;
    }
  } else {
    std::array<double, kChunk> values;
    std::copy_n(from, count, values.begin());
    encode_minifloats(dtype, values.data(), to, count, saturate);
  }
}

// Going through the widest type of the source's family keeps this linear in the number of types.
template <class Wide>
void convert_through(DType source, const std::byte* from, DType target, std::byte* to,
                     int64_t total, bool saturate) {
  if (target == dtype_of<Wide>) return read(source, from, reinterpret_cast<Wide*>(to), total);
  std::array<Wide, kChunk> wide;
  for (int64_t i = 0; i < total; i += kChunk) {
    const int64_t count = std::min(kChunk, total - i);
    const bool is_wide = source == dtype_of<Wide>;
    if (!is_wide) read(source, from + i * size_of(source), wide.data(), count);
    write(target, is_wide ? reinterpret_cast<const Wide*>(from) + i : wide.data(),
          to + i * size_of(target), count, saturate);
  }
}

void expect_convertible(DType source, DType target) {
  require(is(source, Numbers | Bools) && is(target, Numbers | Bools), "cannot convert ", source,
          " to ", target);
}

}  // namespace

void convert(DType source, const void* from, DType target, void* to, int64_t count, bool saturate) {
  if (source == target) return copy_elements(source, from, to, count);
  expect_convertible(source, target);
  const auto through = is(source, Floats)        ? convert_through<double>
                       : source == DType::UInt64 ? convert_through<uint64_t>
                                                 : convert_through<int64_t>;
  through(source, static_cast<const std::byte*>(from), target, static_cast<std::byte*>(to), count,
          saturate);
}

void convert(const Tensor& from, const Tensor& to, bool saturate) {
  require(from.count() == to.count(), "cannot convert shape ", from.shape, " to ", to.shape);
  if (from.dtype == to.dtype) return copy_elements(from.dtype, from.data, to.data, from.count());
  expect_convertible(from.dtype, to.dtype);
  parallel_ranges(from.count(), 2, [&](int64_t begin, int64_t end) {
    convert(from.dtype, from.at(begin), to.dtype, to.at(begin), end - begin, saturate);
  });
}

Tensor converted(const Tensor& tensor, DType dtype) {
  if (tensor.dtype == dtype) return tensor;
  Tensor result = Tensor::empty(dtype, tensor.shape);
  convert(tensor, result);
  return result;
}

}  // namespace graphkiln
