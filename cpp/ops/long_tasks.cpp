#include "ops/long_tasks.h"

#include <atomic>
#include <thread>

#include "base/thread_pool.h"
#include "base/work.h"

namespace graphkiln {
namespace {

constexpr int64_t kLongTask = int64_t{1} << 24;

struct Abandoned {};

}  // namespace

// Only the calling thread has the run's watches. So it keeps looking until the last task has ended,
// and the others watch for its failure.
void parallel_long_for(int64_t count, int64_t work, FunctionRef<void(int64_t, int)> task) {
  if (count == 0 || work / count < kLongTask) return parallel_for(count, work, task);
  std::atomic<int64_t> next = 0;
  std::atomic<int64_t> done = 0;
  std::atomic<bool> failed = false;
  parallel_for(count, work, [&](int64_t, int thread) {
    const Watch others(0, [&] {
      if (failed) throw Abandoned{};
    });
    try {
      for (int64_t index = next++; index < count; index = next++, ++done) {
        Watch::check();
        task(index, thread);
      }
      for (; thread == 0 && done < count; std::this_thread::yield()) Watch::check();
    } catch (const Abandoned&) {  // NOLINT(bugprone-empty-catch): the first failure is reported
    } catch (...) {
      failed = true;
      throw;
    }
  });
}

void parallel_long_ranges(int64_t count, int64_t item_work,
                          FunctionRef<void(int64_t, int64_t)> body) {
  if (item_work < kLongTask) return parallel_ranges(count, item_work, body);
  parallel_long_for(count, work_of({count, item_work}), [&](int64_t i, int) { body(i, i + 1); });
}

}  // namespace graphkiln
