#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>

namespace graphkiln {

// A count of operations, as the product of sizes. It stops at 2^58 rather than overflow.
inline int64_t work_of(std::initializer_list<int64_t> sizes) {
  constexpr int64_t most = int64_t{1} << 58;
  int64_t work = 1;
  for (const int64_t size : sizes) {
    if (__builtin_mul_overflow(work, size, &work) || work > most) work = most;
  }
  return work;
}

// While it lives, a parallel loop on this thread throws `Passed` instead of starting, if it
// estimates more work than this. Unlike a time limit, that has the same outcome on any machine.
class WorkLimit {
 public:
  struct Passed {};

  explicit WorkLimit(int64_t work) : outer_(std::exchange(most_, work)) {}
  WorkLimit(const WorkLimit&) = delete;
  WorkLimit& operator=(const WorkLimit&) = delete;
  ~WorkLimit() { most_ = outer_; }

  static void check(int64_t work) {
    if (work > most_) throw Passed{};
  }

 private:
  static inline thread_local int64_t most_ = INT64_MAX;
  int64_t outer_;
};

}  // namespace graphkiln
