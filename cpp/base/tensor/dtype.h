#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "base/error.h"

namespace graphkiln {

// Element types, numbered as in ONNX. Types narrower than a byte take a whole byte in memory, in
// its low bits. A sequence or a map is a scalar whose one element is a list of tensors.
enum class DType : uint8_t {
  Undefined,
  Float32,
  UInt8,
  Int8,
  UInt16,
  Int16,
  Int32,
  Int64,
  String,
  Bool,
  Float16,
  Float64,
  UInt32,
  UInt64,
  Complex64,
  Complex128,
  BFloat16,
  Float8E4M3FN,
  Float8E4M3FNUZ,
  Float8E5M2,
  Float8E5M2FNUZ,
  UInt4,
  Int4,
  Float4E2M1,
  Float8E8M0,
  UInt2,
  Int2,
  Float6E2M3,
  Float6E3M2,
  Sequence,
  Map,  // the list holds the keys, then the values
};

// Sets of element types.
enum Types : uint8_t {
  Floats = 1,
  Signed = 2,
  Unsigned = 4,
  Bools = 8,
  Strings = 16,
  Complexes = 32,
  Containers = 64,
  Integers = Signed | Unsigned,
  Numbers = Floats | Integers,
  Tensors = Numbers | Bools | Strings | Complexes,
  Anything = Tensors | Containers,
};

bool is(DType dtype, int types);
size_t size_of(DType dtype);            // bytes in memory
int bits_of(DType dtype);               // bits in a file
std::string_view name_of(DType dtype);  // as NumPy and ml_dtypes spell it
DType dtype_from_onnx(int64_t code);
inline void append(std::string& text, DType dtype) { text += name_of(dtype); }

// Whether elements are plain bytes, with nothing to construct or destroy.
inline bool is_plain(DType dtype) { return !is(dtype, Strings | Containers); }

template <class T>
inline constexpr DType dtype_of = DType::Undefined;
// clang-format off
template <> inline constexpr DType dtype_of<float> = DType::Float32;
template <> inline constexpr DType dtype_of<double> = DType::Float64;
template <> inline constexpr DType dtype_of<int8_t> = DType::Int8;
template <> inline constexpr DType dtype_of<int16_t> = DType::Int16;
template <> inline constexpr DType dtype_of<int32_t> = DType::Int32;
template <> inline constexpr DType dtype_of<int64_t> = DType::Int64;
template <> inline constexpr DType dtype_of<uint8_t> = DType::UInt8;
template <> inline constexpr DType dtype_of<uint16_t> = DType::UInt16;
template <> inline constexpr DType dtype_of<uint32_t> = DType::UInt32;
template <> inline constexpr DType dtype_of<uint64_t> = DType::UInt64;
template <> inline constexpr DType dtype_of<bool> = DType::Bool;
template <> inline constexpr DType dtype_of<std::string> = DType::String;
// clang-format on

// Calls `body.operator()<T>()` with the one of `Ts` that `dtype` names.
template <class... Ts>
void dispatch(DType dtype, auto&& body) {
  const bool found = ((dtype == dtype_of<Ts> && (body.template operator()<Ts>(), true)) || ...);
  if (!found) unsupported("it does not take ", dtype, " elements");
}

// The types that remain after `widened`.
void dispatch_floats(DType dtype, auto&& body) { dispatch<float, double>(dtype, body); }
void dispatch_numbers(DType dtype, auto&& body) {
  dispatch<float, double, int64_t, uint64_t>(dtype, body);
}

// The type in which portable kernels compute: float32 for narrower floats, int64 for narrower
// integers, and otherwise the type itself.
DType widened(DType dtype);

}  // namespace graphkiln
