#pragma once

#include <array>
#include <string>
#include <utility>

#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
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

[[noreturn]] void refuse_index(int64_t index, int64_t size);

// Checks an index that may count from the end, and returns it counted from the start.
inline int64_t checked_index(int64_t index, int64_t size) {
  const int64_t from_start = index < 0 ? index + size : index;
  if (static_cast<uint64_t>(from_start) >= static_cast<uint64_t>(size)) refuse_index(index, size);
  return from_start;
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

// Rows of `length` elements, by their number in a dense tensor.
struct IndexedRows {
  Ints numbers;
  int64_t length;
};

// Copies those rows of `data` to `result`.
void take_rows(const Tensor& data, const IndexedRows& rows, const Tensor& result);

// Checks the data and indices of GatherElements or ScatterElements.
void check_element_indices(Inference& rule);

// Calls `visit(i, offset)`, in parallel, with the offset in the data that the `i`-th index names.
void visit_indexed_elements(const Shape& data, const Tensor& indices, size_t axis, auto visit) {
  if (indices.count() == 0) return;
  const Tensor wide = converted(indices, DType::Int64);
  Layout others{indices.shape, dense_strides(data)};
  const int64_t axis_stride = std::exchange(others.strides[axis], 0);
  parallel_ranges(indices.count(), 2, [&](int64_t begin, int64_t end) {
    // Copies that no store can alias.
    const int64_t stride = axis_stride;
    const int64_t size = data[axis];
    const int64_t width = others.shape.back();
    const int64_t step = others.strides.back();
    const int64_t* index = wide.as<int64_t>();
    for (int64_t i = begin, row = begin / width; i < end; ++row) {
      int64_t offset = offset_of(others, row, others.rank() - 1) + (i - row * width) * step;
      for (const int64_t stop = std::min(end, (row + 1) * width); i < stop; ++i, offset += step) {
        visit(i, offset + checked_index(index[i], size) * stride);
      }
    }
  });
}

// The same offsets, as rows of one element.
IndexedRows element_rows(const Shape& data, const Tensor& indices, size_t axis);

// What GatherND and ScatterND address, and its shape.
IndexedRows tuple_rows(const Shape& data, const Tensor& indices, size_t batch_axes);
Dims tuple_rows_shape(Inference& rule, int64_t batch_axes);

}  // namespace graphkiln
