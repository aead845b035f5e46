#pragma once

#include "base/system/thread_pool.h"
#include "base/system/watch.h"

namespace graphkiln {

// The name by which backends/cpu/recurrent.cpp calls `parallel_for`.
inline constexpr auto parallel_long_for = parallel_for;

}  // namespace graphkiln
