#pragma once

#include "python/arrays.h"
#include "runtime/backend.h"

// The core's side of graphkiln.custom.
namespace graphkiln {

// A backend that first offers each node to the planner for its type, if there is one.
std::shared_ptr<const Backend> with_own_kernels(std::shared_ptr<const Backend> backend,
                                                const nb::dict& planners);

void bind_custom(nb::module_& module);

}  // namespace graphkiln
