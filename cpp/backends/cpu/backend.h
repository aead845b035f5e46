#pragma once

#include "runtime/backend.h"

namespace graphkiln::cpu {

std::shared_ptr<const Backend> backend();

}  // namespace graphkiln::cpu
