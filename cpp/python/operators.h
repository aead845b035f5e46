#pragma once

#include <nanobind/nanobind.h>

#include "onnx/import.h"

namespace graphkiln {

// A `FunctionSource` that asks the onnx package. It takes the GIL itself.
std::optional<std::string> standard_function(const FunctionQuery& query);

// The registry, for the manual.
nanobind::list describe_operators();

}  // namespace graphkiln
