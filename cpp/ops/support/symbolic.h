// Element-wise arithmetic on the symbolic contents of short integer tensors, such as shapes.

#pragma once

#include <optional>

#include "base/function_ref.h"
#include "ops/core/inference.h"

namespace graphkiln {

// An input's elements broadcast to the output's shape, where they are known in symbols.
std::optional<Dims> broadcast_elements(Inference& rule, size_t input);

// Sets the output's elements to `function` of the two inputs', where both are known in symbols.
void combine_elements(Inference& rule, FunctionRef<Dim(const Dim&, const Dim&)> function);

}  // namespace graphkiln
