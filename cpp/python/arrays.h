#pragma once

#include <nanobind/nanobind.h>

#include "base/tensor/tensor.h"

namespace graphkiln {

namespace nb = nanobind;

// What becomes of the arrays in a list. A sequence that may outlive the run needs copies.
enum class Items : uint8_t { Copied, Borrowed };

// Borrows the memory of an aligned, contiguous NumPy array, and converts anything else. `keep`
// receives the objects that must outlive the tensor.
Tensor from_python(nb::handle value, nb::list& keep, Items mode = Items::Copied);

// An array that shares the tensor's memory, a list, a dict or None.
nb::object to_python(const Tensor& tensor);

// Text from a model, which may not be valid UTF-8.
nb::str to_python(std::string_view text);

}  // namespace graphkiln
