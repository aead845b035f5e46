#pragma once

#include <cstdint>
#include <vector>

#include "base/function_ref.h"
#include "base/system/run_context.h"

namespace graphkiln {

constexpr int kMaxThreads = 256;

// The threads of one load or run: the calling thread, and workers that its parallel loops borrow
// from the process's pool until the team ends. When teams together ask for more threads than there
// are CPUs, each gets a part in proportion, and at least its calling thread.
class ThreadTeam {
 public:
  explicit ThreadTeam(int threads);
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ~ThreadTeam();

  // For `parallel_for`. Returns false, having done nothing, if the team has no worker at present.
  bool run(int64_t count, int threads, FunctionRef<void(int64_t, int)> task);

 private:
  struct Pool;
  class Worker;

  void enter();
  void leave();
  int size() const { return static_cast<int>(workers_.size()) + 1; }
  int allowance() const;
  void resize(int wanted);

  int threads_;
  Pool* pool_ = nullptr;
  std::vector<Worker*> workers_;
  ContextScope scope_;
};

// Calls `task(index, thread)` for each index below `count`, with `thread` below the context's
// `threads`. Each thread starts on its own consecutive share, then helps the others. `work`
// estimates the whole loop in element operations: a small loop wakes nobody. A loop inside a shared
// loop is serial. An exception reaches the caller. Cancellation stops a long loop between tasks,
// and on any thread wherever a task checks for it.
void parallel_for(int64_t count, int64_t work, FunctionRef<void(int64_t, int)> task);

// Calls `body(begin, end)` on ranges that cover `count` items of `item_work` operations each.
void parallel_ranges(int64_t count, int64_t item_work, FunctionRef<void(int64_t, int64_t)> body);

}  // namespace graphkiln
