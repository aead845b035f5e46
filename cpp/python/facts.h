#pragma once

#include "graph/graph.h"
#include "python/arrays.h"

// Types, shapes, constants and attributes, to and from Python.
namespace graphkiln {

// Type checkers take the result as Any.
inline nb::any as_any(const nb::object& value) { return nb::borrow<nb::any>(value); }

// A NumPy type; None if it is unknown or a container's.
nb::object to_python(DType dtype);
DType dtype_from_python(nb::handle dtype);

// A tuple of ints and Dims, or None. On the way in, a size that is None is a new unknown.
nb::object to_python(const std::optional<Dims>& shape);
std::optional<Dims> shape_from_python(nb::handle shape);

// An array that shares the tensor's memory, and cannot be written.
nb::object read_only(const Tensor& tensor);
// A copy of anything that NumPy takes as an array.
Tensor constant_from_python(nb::handle value);

std::string text_from_python(nb::handle text);

// For all attributes but bodies.
nb::object attribute_to_python(const Attribute& attribute);
Attribute attribute_from_python(nb::handle value);

void bind_dims(nb::module_& module);

}  // namespace graphkiln
