#pragma once

#include <cstdint>

#include "base/function_ref.h"
#include "base/watch.h"

namespace graphkiln {

// For kernels in which one task can take far longer than reading its operands does.

// Lets a timeout or Ctrl-C stop the task ahead of a piece of this many operations.
inline void watch_before(int64_t work) {
  if (work >= 256) Watch::check();
}

// As `parallel_for` and `parallel_ranges`, but `watch_before` stops the tasks of every thread.
void parallel_long_for(int64_t count, int64_t work, FunctionRef<void(int64_t, int)> task);
void parallel_long_ranges(int64_t count, int64_t item_work,
                          FunctionRef<void(int64_t, int64_t)> body);

}  // namespace graphkiln
