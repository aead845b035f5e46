#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "base/tensor/dtype.h"
#include "base/tensor/shape.h"

namespace graphkiln {

// A dense row-major array. Copies share their elements. Without an owner it only borrows them.
// The default tensor stands for an absent value.
struct Tensor {
  DType dtype = DType::Undefined;
  Shape shape;
  void* data = nullptr;
  std::shared_ptr<void> owner;

  static Tensor empty(DType dtype, Shape shape);
  static Tensor zeros(DType dtype, Shape shape);
  static Tensor container(DType dtype, std::vector<Tensor> items);

  template <class T>
  static Tensor of(const std::vector<T>& values) {
    Tensor tensor = empty(dtype_of<T>, {std::ssize(values)});
    std::copy(values.begin(), values.end(), tensor.as<T>());
    return tensor;
  }

  template <class T>
  static Tensor scalar(T value) {
    Tensor tensor = empty(dtype_of<T>, {});
    *tensor.as<T>() = value;
    return tensor;
  }

  explicit operator bool() const { return dtype != DType::Undefined; }
  size_t rank() const { return shape.size(); }
  int64_t count() const { return count_of(shape); }
  size_t bytes() const { return count() * size_of(dtype); }
  Layout layout() const { return Layout::dense(shape); }

  // Typed access is always checked, since a model may put any type anywhere.
  template <class T>
  T* as() const {
    expect(dtype_of<T>);
    return static_cast<T*>(data);
  }
  template <class T>
  std::span<T> span() const {
    return {as<T>(), static_cast<size_t>(count())};
  }
  void expect(DType expected) const;
  // The address of the `index`-th element.
  std::byte* at(int64_t index) const {
    return static_cast<std::byte*>(data) + index * static_cast<int64_t>(size_of(dtype));
  }
  const std::vector<Tensor>& items() const;

  // The elements, converted from any numeric type.
  Ints to_ints() const;
  std::vector<double> to_doubles() const;
  // The only element.
  int64_t to_int() const;
  double to_double() const;

  Tensor reshaped(Shape target) const;
  Tensor clone() const;
  // A dense copy of the elements that `layout` picks.
  Tensor gathered(const Layout& layout) const;
  // A tensor that may be kept: this one, or a clone if it only borrows.
  Tensor retained() const { return owner ? *this : clone(); }
};

bool identical(const Tensor& a, const Tensor& b);

}  // namespace graphkiln
