#pragma once

#include <memory>
#include <string_view>

#include "runtime/backend.h"

namespace graphkiln::cpu {

std::shared_ptr<const Backend> backend();

// The instruction set whose kernels this process uses.
std::string_view instruction_set();

}  // namespace graphkiln::cpu
