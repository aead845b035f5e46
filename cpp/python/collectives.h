#pragma once

#include <nanobind/nanobind.h>

namespace graphkiln {

// Routes the collective operators to graphkiln.distributed.
void bind_collectives(nanobind::module_& module);

}  // namespace graphkiln
