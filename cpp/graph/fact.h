#pragma once

#include <optional>

#include "base/tensor/tensor.h"
#include "graph/dim.h"

namespace graphkiln {

// What is known about a value: in symbols at load, and in numbers once input shapes are bound.
struct Fact {
  DType dtype = DType::Undefined;
  std::optional<Dims> shape;      // empty if even the rank is unknown; a container is a scalar
  std::optional<Dims> elements;   // the contents of a short shape, or of what is computed from one
  Tensor constant;                // the contents, where they are known in full
  DType item = DType::Undefined;  // the element type of a sequence's tensors
  bool optional = false;          // may be absent in a run, so its shape is unknown until then

  static constexpr int64_t kMostElements = 64;
  static Fact of(Tensor constant);
  // The shape in numbers, if it is known that well.
  std::optional<Shape> concrete_shape() const { return shape ? to_ints(*shape) : std::nullopt; }
};

}  // namespace graphkiln
