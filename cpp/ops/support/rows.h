#pragma once

#include <array>
#include <span>

#include "base/function_ref.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "ops/support/axes.h"

namespace graphkiln {

// Consecutive elements of any type, read as `T`. They are converted a piece at a time.
template <class T>
struct WidenedRow {
  static constexpr int64_t kPiece = 2048;

  DType dtype;
  const std::byte* data;
  int64_t length;

  // Calls `body` with each element in order.
  void for_each(auto&& body) const {
    std::array<T, kPiece> converted;
    for (int64_t begin = 0; begin < length; begin += kPiece) {
      if (begin > 0) check_cancelled();
      const int64_t count = std::min(kPiece, length - begin);
      const T* piece = converted.data();
      if (dtype == dtype_of<T>) {
        piece = reinterpret_cast<const T*>(data) + begin;
      } else {
        convert(dtype, data + begin * size_of(dtype), dtype_of<T>, converted.data(), count);
      }
      for (int64_t i = 0; i < count; ++i) body(piece[i]);
    }
  }
};

// A tensor as contiguous rows that run along some of its axes, one for each position on the others.
// It works on a transposed copy unless those axes are the last.
class Rows {
 public:
  static Rows reading(const Tensor& tensor, AxisSet axes);
  // What is written to these rows reaches the tensor with `store`.
  static Rows writing(const Tensor& tensor, AxisSet axes);
  void store() const;

  template <class T>
  std::span<T> row(int64_t index) const {
    return {rows_.as<T>() + index * length_, static_cast<size_t>(length_)};
  }
  // Sets each element of `output` to `function` of a row, in parallel.
  template <class T, class Result>
  void reduce(const Tensor& output, const auto& function) const;
  // Calls `body` with each row's index, in parallel.
  void for_each(FunctionRef<void(int64_t)> body) const;

 private:
  Rows(const Tensor& tensor, AxisSet axes);

  Tensor rows_;
  void* home_;
  Layout transposed_;
  int64_t count_ = 1, length_ = 1;
};

template <class T, class Result>
void Rows::reduce(const Tensor& output, const auto& function) const {
  // Short rows are converted many at a time.
  constexpr int64_t kPiece = WidenedRow<T>::kPiece;
  const int64_t batch = kPiece / std::clamp<int64_t>(length_, 1, kPiece);
  const DType dtype = batch > 1 ? dtype_of<T> : rows_.dtype;
  parallel_ranges(count_, 4 * length_ + 8, [&](int64_t begin, int64_t end) {
    std::array<T, kPiece> values;
    std::array<Result, kPiece> results;
    for (int64_t first = begin; first < end; first += batch) {
      const int64_t count = std::min(batch, end - first);
      const std::byte* data = rows_.at(first * length_);
      if (dtype != rows_.dtype) {
        convert(rows_.dtype, data, dtype, values.data(), count * length_);
        data = reinterpret_cast<const std::byte*>(values.data());
      }
      for (int64_t i = 0; i < count; ++i)
        results[i] = function(WidenedRow<T>{dtype, data + i * length_ * sizeof(T), length_});
      convert(dtype_of<Result>, results.data(), output.dtype, output.at(first), count);
    }
  });
}

inline AxisSet only(size_t axis) { return AxisSet().set(axis); }
inline AxisSet axes_from(size_t first) { return AxisSet().set() << first; }

// Calls `body(from, to, index)` on corresponding rows of two tensors that differ at most on `axes`.
template <class T>
void map_rows(const Tensor& input, const Tensor& output, AxisSet axes, const auto& body) {
  const Rows from = Rows::reading(input, axes);
  const Rows to = Rows::writing(output, axes);
  from.for_each([&](int64_t i) { body(std::span<const T>(from.row<T>(i)), to.row<T>(i), i); });
  to.store();
}

}  // namespace graphkiln
