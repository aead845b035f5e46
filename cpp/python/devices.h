#pragma once

#include "python/arrays.h"
#include "runtime/backend.h"

namespace graphkiln {

struct DeviceHandle {
  std::shared_ptr<const Backend> backend;
};

void bind_devices(nb::module_& module);

}  // namespace graphkiln
