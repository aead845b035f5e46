#pragma once

#include "runtime/bind/binder.h"

namespace graphkiln {

// The bytes that a launch reads and writes, for profiles. A kernel that uses only a part of an
// operand gives a view of that size.
int64_t traffic_of(const Node& node, const Launch& launch);

}  // namespace graphkiln
