// Turns the C interface's arguments into the C++ values that InfiniOps takes.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "backends/infini/operators.h"

namespace graphkiln::infini {

using Tensor = rt::TensorView;

template <class T>
inline constexpr bool kIsOptional = false;
template <class T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

// The kind of argument that a parameter of type T takes; none, for types we never pass.
template <class T>
inline constexpr int kKindOf = std::is_same_v<T, Tensor>                 ? GK_TENSOR
                               : std::is_integral_v<T>                   ? GK_INTEGER
                               : std::is_floating_point_v<T>             ? GK_REAL
                               : std::is_same_v<T, std::vector<int64_t>> ? GK_INTEGERS
                               : std::is_same_v<T, std::string>          ? GK_TEXT
                                                                         : -1;

template <class T>
bool accepts(const gk_argument& argument) {
  if constexpr (kIsOptional<T>) {
    return argument.kind == GK_ABSENT || accepts<typename T::value_type>(argument);
  } else {
    return argument.kind == kKindOf<T>;
  }
}

inline rt::DataType data_type(int32_t onnx_type) {
  using enum rt::DataType;
  constexpr std::pair<int32_t, rt::DataType> kTypes[] = {
      {1, kFloat32}, {2, kUInt8},    {3, kInt8},     {4, kUInt16},  {5, kInt16},   {6, kInt32},
      {7, kInt64},   {10, kFloat16}, {11, kFloat64}, {12, kUInt32}, {13, kUInt64}, {16, kBFloat16}};
  for (const auto& [number, type] : kTypes) {
    if (number == onnx_type) return type;
  }
  throw std::invalid_argument("InfiniRT lacks ONNX element type " + std::to_string(onnx_type));
}

template <class T>
T decode(const gk_argument& argument, const rt::Device& device) {
  if constexpr (kIsOptional<T>) {
    if (argument.kind == GK_ABSENT) return std::nullopt;
    return decode<typename T::value_type>(argument, device);
  } else if constexpr (kKindOf<T> == GK_TENSOR) {
    const Tensor::Shape shape(argument.values, argument.values + argument.integer);
    const Tensor::Strides strides(argument.strides, argument.strides + argument.integer);
    return Tensor(nullptr, shape, data_type(argument.dtype), device, strides);
  } else if constexpr (kKindOf<T> == GK_INTEGER) {
    return static_cast<T>(argument.integer);
  } else if constexpr (kKindOf<T> == GK_REAL) {
    return static_cast<T>(argument.real);
  } else if constexpr (kKindOf<T> == GK_INTEGERS) {
    return T(argument.values, argument.values + argument.integer);
  } else if constexpr (kKindOf<T> == GK_TEXT) {
    return argument.text;
  } else {
    throw std::invalid_argument("this kind of argument cannot be passed to InfiniOps");
  }
}

// Gives a tensor argument the next address.
template <class T>
void attach(T& argument, void* const*& addresses) {
  if constexpr (kIsOptional<T>) {
    if (argument) attach(*argument, addresses);
  } else if constexpr (kKindOf<T> == GK_TENSOR) {
    argument.data() = *addresses++;
  }
}

}  // namespace graphkiln::infini
