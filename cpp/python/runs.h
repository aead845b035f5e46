#pragma once

#include <nanobind/nanobind.h>

#include "runtime/execute/model.h"

namespace graphkiln {

// Adds the ways to run a model, sessions, and the memory limit.
void bind_runs(nanobind::module_& module, nanobind::class_<Model>& model);

}  // namespace graphkiln
