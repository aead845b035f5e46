#include "base/system/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "base/system/cgroup.h"
#include "base/system/watch.h"
#include "base/system/work.h"
#include "base/tensor/shape.h"

namespace graphkiln {
namespace {

constexpr int kMaxThreads = 256;
constexpr int64_t kWorthSharing = 32768;  // element operations; a few microseconds
constexpr int64_t kWorthWatching = int64_t{1} << 22;
constexpr auto kSpinTime = std::chrono::milliseconds(1);

thread_local int thread_limit = 1;

// Waits politely: after a while, a thread that shares this core gets its turn.
void relax(unsigned spins) {
  if (spins % 1024 == 1023) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Ends a task whose loop has failed on another thread.
struct Abandoned {};

class Pool {
 public:
  // Returns false, having done nothing, if another loop has the workers.
  bool run(int64_t count, int threads, FunctionRef<void(int64_t, int)> task) {
    if (taken_.exchange(true, std::memory_order_acquire)) return false;
    threads_ = threads = hire(threads);
    task_ = &task;
    for (int t = 0; t < threads; ++t) {
      shares_[t].next.store(count * t / threads, std::memory_order_relaxed);
      shares_[t].end = count * (t + 1) / threads;
    }
    state_.fetch_add(kLoop + kOpen);
    if (sleepers_.load() > 0) {
      const std::scoped_lock lock(mutex_);
      wake_.notify_all();
    }
    work(0);
    // A worker that has not joined by now is not waited for.
    state_.fetch_sub(kOpen);
    for (unsigned spins = 1; state_.load() % kOpen != 0; ++spins) {
      relax(spins);
      // Only this thread has the run's watches.
      if (spins % 1024 == 0 && !failed_) attempt(Watch::check);
    }
    if (failure_) failed_ = false;
    const std::exception_ptr failure = std::exchange(failure_, nullptr);
    taken_.store(false, std::memory_order_release);
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  // `state_` counts loops, says whether the latest is open, and counts the workers inside it.
  static constexpr uint64_t kOpen = 1 << 16, kLoop = 1 << 17;

  int hire(int threads) {
    if (threads <= hired_) return threads;
    // Signals are for the application's threads.
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    try {
      for (; hired_ < threads; ++hired_) std::thread(&Pool::serve, this, hired_).detach();
    } catch (const std::system_error&) {
      threads = hired_;
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    return threads;
  }

  // The first failure stops the loop, and is the one reported.
  void attempt(auto action) {
    try {
      action();
    } catch (...) {
      if (failed_.exchange(true)) return;
      failure_ = std::current_exception();
      for (int i = 0; i < threads_; ++i)
        shares_[i].next.store(shares_[i].end, std::memory_order_relaxed);
    }
  }

  void work(int thread) {
    const Watch others(0, [this] {
      if (failed_) throw Abandoned{};
    });
    attempt([&] {
      for (int i = 0; i < threads_; ++i) {
        Share& share = shares_[(thread + i) % threads_];
        while (true) {
          const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
          if (index >= share.end) break;
          (*task_)(index, thread);
        }
      }
    });
  }

  void await_loop_after(uint64_t seen) {
    const auto arrived = [&] { return state_.load() / kLoop != seen; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (unsigned spins = 1; !arrived(); ++spins) {
      relax(spins);
      if (spins % 256 != 0 || std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, arrived);
      --sleepers_;
    }
  }

  [[noreturn]] void serve(int thread) {
    for (uint64_t seen = 0;;) {
      await_loop_after(seen);
      uint64_t state = state_.load();
      while ((state & kOpen) != 0 && !state_.compare_exchange_weak(state, state + 1)) {
      }
      seen = state / kLoop;
      if ((state & kOpen) == 0) continue;
      if (thread < threads_) work(thread);
      state_.fetch_sub(1);
    }
  }

  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::array<Share, kMaxThreads> shares_{};
  alignas(64) std::atomic<uint64_t> state_ = 0;
  const FunctionRef<void(int64_t, int)>* task_ = nullptr;
  int threads_ = 1;
  std::atomic<bool> failed_ = false;
  alignas(64) std::atomic<bool> taken_ = false;
  std::atomic<int> sleepers_ = 0;
  int hired_ = 1;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Never destroyed, so that exit need not stop the workers. A forked child starts a new one.
Pool& pool = *new Pool;
[[maybe_unused]] const int forks_handled =
    pthread_atfork(nullptr, nullptr, [] { new (&pool) Pool; });

void share(int64_t count, int64_t work, FunctionRef<void(int64_t, int)> task) {
  const int64_t threads = std::min({int64_t{thread_limit}, count, 2 * (work / kWorthSharing)});
  if (threads > 1 && pool.run(count, static_cast<int>(threads), task)) return;
  for (int64_t index = 0; index < count; ++index) task(index, 0);
}

}  // namespace

int available_cores() {
  int64_t cores = std::thread::hardware_concurrency();
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::clamp<int64_t>(std::min(cores, cgroup_cores()), 1, kMaxThreads));
}

ThreadLimit::ThreadLimit(int threads)
    : previous_(std::exchange(thread_limit, std::clamp(threads, 1, kMaxThreads))) {}
ThreadLimit::~ThreadLimit() { thread_limit = previous_; }
int ThreadLimit::current() { return thread_limit; }

void parallel_for(int64_t count, int64_t work, FunctionRef<void(int64_t, int)> task) {
  if (std::max(count, work) < kWorthWatching) return share(count, work, task);
  WorkLimit::check(std::max(count, work));
  share(count, work, [&](int64_t index, int thread) {
    task(index, thread);
    if (thread == 0) Watch::check();
  });
}

void parallel_ranges(int64_t count, int64_t item_work, FunctionRef<void(int64_t, int64_t)> body) {
  if (count <= 0) return;
  const int64_t work = work_of({count, std::max<int64_t>(item_work, 1)});
  if (work < (thread_limit == 1 ? kWorthWatching : kWorthSharing)) return body(0, count);
  const int64_t shared = std::min(int64_t{8} * thread_limit, 2 * (work / kWorthSharing));
  const int64_t size = ceil_div(count, std::max(shared, work / kWorthWatching));
  parallel_for(ceil_div(count, size), work,
               [&](int64_t i, int) { body(i * size, std::min(count, (i + 1) * size)); });
}

}  // namespace graphkiln
