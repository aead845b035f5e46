#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/system/run_context.h"

namespace graphkiln {

// While it lives, loads and runs on this thread call `poll` between nodes and within long loops,
// every `seconds` at most. It cancels them by throwing. Cancellations nest.
class Cancellation {
 public:
  Cancellation(double seconds, std::function<void()> poll);

 private:
  friend void check_cancelled();

  double period_, due_;
  std::function<void()> poll_;
  ContextScope scope_{&RunContext::cancellation, this};
};

// A cancellation point: throws if the load or run is to stop.
void check_cancelled();

// Lets a timeout or Ctrl-C stop a kernel ahead of a piece of this many operations.
inline void check_cancelled_before(int64_t work) {
  if (work >= 256) check_cancelled();
}

// Calls `body(begin, end)` on short ranges that cover `count` small steps, in order, and can be
// stopped between them.
[[gnu::always_inline]] inline void cancellable_ranges(int64_t count, auto&& body) {
  constexpr int64_t kStretch = 4096;
  for (int64_t begin = 0; begin < count; begin += kStretch) {
    if (begin > 0) check_cancelled();
    body(begin, std::min(count, begin + kStretch));
  }
}

// The same, with `body(index)` for each step.
[[gnu::always_inline]] inline void cancellable_for(int64_t count, auto&& body) {
  cancellable_ranges(count, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

// As `std::copy_n` and `std::fill_n`.
template <class T>
T* cancellable_copy(const T* from, int64_t count, T* to) {
  cancellable_ranges(
      count, [&](int64_t begin, int64_t end) { std::copy(from + begin, from + end, to + begin); });
  return to + count;
}
template <class T>
T* cancellable_fill(T* to, int64_t count, const T& value) {
  cancellable_ranges(count,
                     [&](int64_t begin, int64_t end) { std::fill(to + begin, to + end, value); });
  return to + count;
}

// `count` copies of a value. Just touching that much fresh memory may take seconds.
template <class T>
std::vector<T> cancellable_vector(int64_t count, const T& value = {}) {
  std::vector<T> values;
  values.reserve(count);
  cancellable_ranges(count, [&](int64_t, int64_t end) { values.resize(end, value); });
  return values;
}

}  // namespace graphkiln
