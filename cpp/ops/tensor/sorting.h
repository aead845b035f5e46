#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <span>
#include <type_traits>

#include "base/tensor/convert.h"

namespace graphkiln {

// A position, and the key by which it is sorted.
struct Keyed {
  uint64_t key;
  int64_t index;
};

// Keys are in the order of their numbers. The two zeros are equal, and so are all NaNs, which come
// last.
template <class T>
uint64_t sort_key(T number) {
  if constexpr (std::is_floating_point_v<T>) {
    using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    const auto size = std::bit_cast<Bits>(std::isnan(number) ? T{NAN} : std::abs(number));
    return sort_key<int64_t>(number < 0 ? -size : size);
  } else if constexpr (std::is_signed_v<T>) {
    return static_cast<uint64_t>(int64_t{number}) ^ uint64_t { 1 } << 63;
  } else {
    return number;
  }
}

// The tensor itself if its elements are numbers of C++, or else a copy in such a type.
inline Tensor sortable(const Tensor& numbers) {
  const DType dtype = numbers.dtype;
  if (dtype == DType::Bool) return converted(numbers, DType::UInt8);
  if (is(dtype, Floats)) return converted(numbers, widened(dtype));
  return bits_of(dtype) < 8 ? converted(numbers, DType::Int8) : numbers;
}

void dispatch_sortable(DType dtype, auto&& body) {
  dispatch<float, double, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>(
      dtype, body);
}

// Puts an item among the `count` sorted ones from `first` on, after those with its key.
inline void insert_sorted(Keyed* first, int64_t count, Keyed item) {
  for (; count > 0 && first[count - 1].key > item.key; --count) first[count] = first[count - 1];
  first[count] = item;
}

// Up to this many items are best sorted by insertion.
constexpr int64_t kFewToSort = 32;

// A stable radix sort, in parallel. It may leave what follows the first `wanted` items unsorted,
// though equal keys keep their order there too.
void sort_by_key(std::span<Keyed> items, int64_t wanted = INT64_MAX);

}  // namespace graphkiln
