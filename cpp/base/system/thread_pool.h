#pragma once

#include <cstdint>

#include "base/function_ref.h"

namespace graphkiln {

// The cores that this process may use, by affinity and cgroup quota.
int available_cores();

// Sets how many threads the parallel loops of the calling thread use while it lives.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads);
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit();
  static int current();

 private:
  int previous_;
};

// Calls `task(index, thread)` for each index below `count`, with `thread` below the current limit.
// Each thread starts on its own consecutive share, then helps the others. `work` estimates the
// whole loop in element operations: a small loop wakes nobody. An exception reaches the caller.
// The caller's watches stop a long loop between tasks, and on any thread wherever a task looks.
void parallel_for(int64_t count, int64_t work, FunctionRef<void(int64_t, int)> task);

// Calls `body(begin, end)` on ranges that cover `count` items of `item_work` operations each.
void parallel_ranges(int64_t count, int64_t item_work, FunctionRef<void(int64_t, int64_t)> body);

}  // namespace graphkiln
