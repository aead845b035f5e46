#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

// A child process has only the thread that forked it, so it must never wait for any other. Use this
// in place of std::mutex, and base/lazily.h in place of a local static.
namespace graphkiln {

// A recursive mutex that a child finds free. If it was held at the fork, what it guards may be half
// changed, and the child first calls `repair`. Declare it after what it guards.
class Mutex {
 public:
  explicit Mutex(std::function<void()> repair = [] {});
  Mutex(const Mutex&) = delete;
  Mutex& operator=(const Mutex&) = delete;
  ~Mutex() { adopt(); }

  void lock();
  void unlock();

 private:
  void adopt();

  std::function<void()> repair_;
  std::recursive_mutex mutex_;
  std::atomic<int> holds_ = 0;
  std::atomic<unsigned> generation_;  // of the process in which `mutex_` was made
};

// Empties caches that may be half changed, without looking at them.
template <class... Caches>
void abandon(Caches&... caches) {
  (std::construct_at(&caches), ...);
}

}  // namespace graphkiln
