#pragma once

#include "python/arrays.h"

namespace graphkiln {

void bind_sources(nb::module_& module);

}  // namespace graphkiln
