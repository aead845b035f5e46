#pragma once

#include <cstdint>
#include <utility>

namespace graphkiln {

// Marks one iteration of a body on this thread, so that a seeded draw differs from the last one.
class Iteration {
 public:
  explicit Iteration(uint64_t index) : outer_(std::exchange(key_, key_ * kSpread + index)) {}
  Iteration(const Iteration&) = delete;
  Iteration& operator=(const Iteration&) = delete;
  ~Iteration() { key_ = outer_; }

  // Stands for the indices of all enclosing iterations. Zero outside any, and in the first.
  static uint64_t key() { return key_; }

 private:
  static constexpr uint64_t kSpread = 0x9e3779b97f4a7c15U;
  static inline thread_local uint64_t key_ = 0;
  uint64_t outer_;
};

}  // namespace graphkiln
