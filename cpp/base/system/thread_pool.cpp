#include "base/system/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <exception>
#include <system_error>
#include <thread>

#include "base/error.h"
#include "base/system/cancellation.h"
#include "base/system/cores.h"
#include "base/system/fork.h"
#include "base/system/work.h"
#include "base/tensor/shape.h"

namespace graphkiln {
namespace {

constexpr int64_t kWorthSharing = 32768;  // element operations; a few microseconds
constexpr int64_t kWorthCancelling = int64_t{1} << 22;
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// Waits politely: after a while, a thread that shares this core gets its turn.
void relax(unsigned spins) {
  if (spins % 1024 == 1023) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// One parallel loop, on its caller's stack.
class Loop {
 public:
  Loop(int64_t count, int threads, FunctionRef<void(int64_t, int)> task)
      : task_(task), threads_(threads), context_(run_context()) {
    // Only the caller polls for cancellation. Workers learn of it as a failure of the loop.
    context_.cancellation = nullptr;
    for (int t = 0; t < threads; ++t) shares_[t] = {count * t / threads, count * (t + 1) / threads};
  }

  const RunContext& context() const { return context_; }

  void work(int thread) {
    const Cancellation on_failure(0, [this] {
      if (failed_) throw Abandoned{};
    });
    attempt([&] {
      for (int i = 0; i < threads_; ++i) {
        Share& share = shares_[(thread + i) % threads_];
        for (int64_t index = share.take(); index < share.end; index = share.take())
          task_(index, thread);
      }
    });
  }

  // The first failure stops the loop, and is the one reported.
  void attempt(auto action) {
    try {
      if (!failed_) action();
    } catch (...) {
      if (failed_.exchange(true)) return;
      failure_ = std::current_exception();
      for (int t = 0; t < threads_; ++t) shares_[t].drop();
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct Abandoned {};

  // Trivial, so that the unused ones cost nothing.
  struct alignas(64) Share {
    int64_t next, end;

    int64_t take() { return std::atomic_ref(next).fetch_add(1, std::memory_order_relaxed); }
    void drop() { std::atomic_ref(next).store(end, std::memory_order_relaxed); }
  };

  FunctionRef<void(int64_t, int)> task_;
  int threads_;
  std::atomic<bool> failed_ = false;
  RunContext context_;
  std::exception_ptr failure_;
  std::array<Share, kMaxThreads> shares_;
};

}  // namespace

// A thread and its mailbox, which only the team that has borrowed it posts to.
class alignas(64) ThreadTeam::Worker {
 public:
  // Null if the system has no thread to give. A worker lasts as long as the process.
  static Worker* start() {
    auto worker = std::make_unique<Worker>();
    // Signals are for the application's threads.
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    try {
      std::thread(&Worker::serve, worker.get()).detach();
    } catch (const std::system_error&) {
      worker.reset();
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    return worker.release();
  }

  void post(Loop& loop, int thread) {
    loop_ = &loop;
    thread_ = thread;
    if (state_.exchange(Posted) == Asleep) state_.notify_one();
  }

  // Takes the post back if the worker has not started on it. False while it works.
  bool recall() { return change(Posted, Missed) || state_ != Working; }

  void rest() {
    if (!change(Spinning, Asleep)) change(Missed, Asleep);
  }

 private:
  // NOLINTNEXTLINE(performance-enum-size): a futex is an int
  enum State : int { Asleep, Spinning, Posted, Missed, Working };

  bool change(State from, State to) {
    return state_ == from && state_.compare_exchange_strong(from, to);
  }

  void await_post() {
    auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (unsigned spins = 1; !change(Posted, Working); ++spins) {
      relax(spins);
      if (spins % 256 != 0) continue;
      const auto now = std::chrono::steady_clock::now();
      // A worker that came too late for a loop is not idle: the next one is near.
      if (change(Missed, Spinning)) deadline = now + kSpinTime;
      if (now > deadline) change(Spinning, Asleep);
      if (state_ != Asleep) continue;
      state_.wait(Asleep);
      deadline = std::chrono::steady_clock::now() + kSpinTime;
    }
  }

  [[noreturn]] void serve() {
    while (true) {
      await_post();
      const ContextScope scope(loop_->context());
      loop_->work(thread_);
      state_.store(Spinning, std::memory_order_release);
    }
  }

  std::atomic<State> state_ = Spinning;
  Loop* loop_ = nullptr;
  int thread_ = 0;
};

// Never destroyed, so that exit need not stop the workers. A forked child makes its own.
struct ThreadTeam::Pool {
  static Pool& get() {
    Pool* pool = current;
    if (pool != nullptr) return *pool;
    auto fresh = std::make_unique<Pool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  static inline constinit std::atomic<Pool*> current = nullptr;
  static inline const int forks_handled =
      pthread_atfork(nullptr, nullptr, [] { current = nullptr; });

  const int cpus = available_cpus();
  std::atomic<int> demand = 0;  // the threads that teams ask for
  std::atomic<int> busy = 0;    // and those that they have, callers included
  // A stack, so that one run after another has the same workers in the same places.
  std::vector<Worker*> idle;
  Mutex mutex{[this] { abandon(idle); }};
};

ThreadTeam::ThreadTeam(int threads)
    : threads_(std::clamp(threads, 1, kMaxThreads)), scope_([this] {
        RunContext context = run_context();
        context.threads = threads_;
        context.team = this;
        return context;
      }()) {
  // A run that a kernel starts takes the place of the run that waits for it.
  if (ThreadTeam* outer = scope_.outer().team) outer->leave();
  enter();
}

ThreadTeam::~ThreadTeam() {
  leave();
  if (ThreadTeam* outer = scope_.outer().team) outer->enter();
}

void ThreadTeam::enter() {
  pool_ = &Pool::get();
  pool_->demand += threads_;
  ++pool_->busy;
}

void ThreadTeam::leave() {
  if (!workers_.empty()) {
    const std::scoped_lock lock(pool_->mutex);
    pool_->idle.insert(pool_->idle.end(), workers_.rbegin(), workers_.rend());
  }
  pool_->busy -= size();
  pool_->demand -= threads_;
  workers_.clear();
}

// The size that the team may have now. One that asks for more than the CPUs is taken at its word.
int ThreadTeam::allowance() const {
  const int capacity = std::max(pool_->cpus, threads_);
  const int64_t demand = pool_->demand;
  const int64_t fair =
      demand <= capacity ? threads_ : ceil_div(int64_t{threads_} * capacity, demand);
  return std::clamp(size() + capacity - pool_->busy, 1, static_cast<int>(fair));
}

void ThreadTeam::resize(int wanted) {
  if (pool_ != Pool::current) {  // A kernel has forked, and this is the child.
    workers_.clear();
    enter();
  }
  if (const int most = allowance(); size() <= most && size() >= std::min(wanted, most)) return;
  const std::scoped_lock lock(pool_->mutex);
  std::vector<Worker*>& idle = pool_->idle;
  for (; size() > allowance(); --pool_->busy) {
    workers_.back()->rest();  // Another run needs its CPU.
    idle.push_back(workers_.back());
    workers_.pop_back();
  }
  for (; size() < std::min(wanted, allowance()); ++pool_->busy) {
    Worker* const worker = idle.empty() ? Worker::start() : idle.back();
    if (worker == nullptr) return;
    workers_.push_back(worker);
    if (!idle.empty()) idle.pop_back();
  }
}

bool ThreadTeam::run(int64_t count, int threads, FunctionRef<void(int64_t, int)> task) {
  resize(threads);
  threads = std::min(threads, size());
  if (threads == 1) return false;
  RunContext inside = run_context();
  inside.threads = 1;
  inside.team = nullptr;
  const ContextScope scope(inside);
  Loop loop(count, threads, task);
  for (int t = 1; t < threads; ++t) workers_[t - 1]->post(loop, t);
  loop.work(0);
  for (int t = 1; t < threads; ++t) {
    for (unsigned spins = 1; !workers_[t - 1]->recall(); ++spins) {
      relax(spins);
      if (spins % 1024 != 0) continue;
      loop.attempt(check_cancelled);
      if (pool_ != Pool::current)
        raise(Fault::Resource, "a signal handler forked the process in the middle of this run");
    }
  }
  loop.rethrow();
  return true;
}

namespace {

void share(const RunContext& context, int64_t count, int64_t work,
           FunctionRef<void(int64_t, int)> task) {
  const int64_t threads = std::min({int64_t{context.threads}, count, 2 * (work / kWorthSharing)});
  if (threads > 1 && context.team->run(count, static_cast<int>(threads), task)) return;
  for (int64_t index = 0; index < count; ++index) task(index, 0);
}

}  // namespace

void parallel_for(int64_t count, int64_t work, FunctionRef<void(int64_t, int)> task) {
  const RunContext& context = run_context();
  if (std::max(count, work) < kWorthCancelling) return share(context, count, work, task);
  if (std::max(count, work) > context.work_limit) throw WorkLimitPassed{};
  share(context, count, work, [&](int64_t index, int thread) {
    task(index, thread);
    if (thread == 0) check_cancelled();
  });
}

void parallel_ranges(int64_t count, int64_t item_work, FunctionRef<void(int64_t, int64_t)> body) {
  if (count <= 0) return;
  const int64_t work = work_of({count, std::max<int64_t>(item_work, 1)});
  const int64_t threads = run_context().threads;
  if (work < (threads == 1 ? kWorthCancelling : kWorthSharing)) return body(0, count);
  const int64_t shared = std::min(8 * threads, 2 * (work / kWorthSharing));
  const int64_t size = ceil_div(count, std::max(shared, work / kWorthCancelling));
  parallel_for(ceil_div(count, size), work,
               [&](int64_t i, int) { body(i * size, std::min(count, (i + 1) * size)); });
}

}  // namespace graphkiln
