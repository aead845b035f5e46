#pragma once

#include <array>
#include <string>

#include "base/tensor.h"
#include "graph/dim.h"

namespace graphkiln {

class Inference;

// Calls `body.operator()<T>()` with a type that copies as `dtype` does. Use with `elements_of`.
void dispatch_storage(DType dtype, auto&& body) {
  if (dtype == DType::String) return body.template operator()<std::string>();
  switch (size_of(dtype)) {
    case 1: return body.template operator()<uint8_t>();
    case 2: return body.template operator()<uint16_t>();
    case 4: return body.template operator()<uint32_t>();
    case 8: return body.template operator()<uint64_t>();
    default: return body.template operator()<std::array<uint64_t, 2>>();
  }
}

template <class T>
T* elements_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.data);
}

// Checks an index that may count from the end, and returns it counted from the start.
inline int64_t checked_index(int64_t index, int64_t size) {
  if (index < -size || index >= size)
    fail("index ", index, " is out of range for an axis of ", size);
  return index < 0 ? index + size : index;
}

// The lengths of the sequences in a batch, checked against the steps that it holds.
Ints sequence_lengths(const Tensor& lengths, int64_t steps);

// Sees `data` as `split`, and copies the slices at `picks` along the middle axis to `result`.
void take(const Tensor& data, AxisSplit split, const Ints& picks, const Tensor& result);

// 0, 1, 2 and so on.
Ints first_integers(int64_t count);

// The coordinates of the `index`-th element, in row-major order.
Ints position_of(int64_t index, std::span<const int64_t> shape);

// Mirrors an index at the first and the last element of an axis, as often as it takes.
int64_t reflected(int64_t index, int64_t size);
// The remainder that is never negative.
inline int64_t wrapped(int64_t index, int64_t size) { return (index % size + size) % size; }

// Picks along every axis at once, so `picks` has the lengths of the result's shape. The one element
// of `fill` stands wherever an axis picks `kOutside`.
constexpr int64_t kOutside = -1;
void take_per_axis(const Tensor& data, const std::vector<Ints>& picks, const Tensor& fill,
                   const Tensor& result);

// Rows of `length` elements, by their number in a dense tensor.
struct IndexedRows {
  Ints numbers;
  int64_t length;
};

// Copies those rows of `data` to `result`.
void take_rows(const Tensor& data, const IndexedRows& rows, const Tensor& result);

// What GatherElements and ScatterElements address, and the check of their data and indices.
IndexedRows element_rows(const Shape& data, const Tensor& indices, size_t axis);
void check_element_indices(Inference& rule);

// What GatherND and ScatterND address, and its shape.
IndexedRows tuple_rows(const Shape& data, const Tensor& indices, size_t batch_axes);
Dims tuple_rows_shape(Inference& rule, int64_t batch_axes);

}  // namespace graphkiln
