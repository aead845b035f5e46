#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

namespace graphkiln {

class Budget;
class Cancellation;
class ThreadTeam;

// What holds for the load or run that a thread is working on. Parallel loops pass it to workers.
struct RunContext {
  int threads = 1;                       // the most that a parallel loop may use
  ThreadTeam* team = nullptr;            // where the loop gets them
  Budget* budget = nullptr;              // what allocations are charged to
  Cancellation* cancellation = nullptr;  // the innermost
  // A parallel loop that estimates more work throws `WorkLimitPassed` instead of starting. Unlike a
  // time limit, that has the same outcome on any machine.
  int64_t work_limit = INT64_MAX;
  // Stands for the indices of all enclosing Loop and Scan iterations, so that seeded draws differ
  // between them. Zero outside any, and in the first.
  uint64_t iteration = 0;
};

struct WorkLimitPassed {};

// Replaces the calling thread's context, or one field of it, while it lives.
class ContextScope {
 public:
  explicit ContextScope(const RunContext& context) : outer_(std::exchange(current_, context)) {}
  template <class T>
  ContextScope(T RunContext::* field, std::type_identity_t<T> value) : outer_(current_) {
    current_.*field = value;
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() { current_ = outer_; }

  const RunContext& outer() const { return outer_; }

 private:
  friend const RunContext& run_context();

  static inline constinit thread_local RunContext current_;
  RunContext outer_;
};

inline const RunContext& run_context() { return ContextScope::current_; }

}  // namespace graphkiln
