// Tensors in a device's memory, to and from other libraries.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/device.h"

namespace graphkiln {

namespace nb = nanobind;

// Borrows a value that DLPack says is not on the host, and is absent for any other. `keep` receives
// what must outlive the tensor. `device` is the model's, or null.
Tensor from_dlpack(nb::handle value, const Device* device, nb::list& keep);

// An object with `__dlpack__` that shares the memory of a tensor on a device.
nb::object to_dlpack(const Tensor& tensor);

}  // namespace graphkiln
