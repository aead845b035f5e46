#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

namespace graphkiln {

// While it lives, loads and runs on this thread call `look` between nodes and within long loops,
// every `seconds` at most. It stops them by throwing. Watches nest.
class Watch {
 public:
  Watch(double seconds, std::function<void()> look);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  static void check();

 private:
  double period_, due_;
  std::function<void()> look_;
  Watch* outer_;
};

// Lets a timeout or Ctrl-C stop a kernel ahead of a piece of this many operations.
inline void watch_before(int64_t work) {
  if (work >= 256) Watch::check();
}

// Calls `body(begin, end)` on short ranges that cover `count` small steps, in order, and can be
// stopped between them.
[[gnu::always_inline]] inline void watched_ranges(int64_t count, auto&& body) {
  constexpr int64_t kStretch = 4096;
  for (int64_t begin = 0; begin < count; begin += kStretch) {
    if (begin > 0) Watch::check();
    body(begin, std::min(count, begin + kStretch));
  }
}

// The same, with `body(index)` for each step.
[[gnu::always_inline]] inline void watched_for(int64_t count, auto&& body) {
  watched_ranges(count, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

// As `std::copy_n` and `std::fill_n`.
template <class T>
T* watched_copy(const T* from, int64_t count, T* to) {
  watched_ranges(
      count, [&](int64_t begin, int64_t end) { std::copy(from + begin, from + end, to + begin); });
  return to + count;
}
template <class T>
T* watched_fill(T* to, int64_t count, const T& value) {
  watched_ranges(count,
                 [&](int64_t begin, int64_t end) { std::fill(to + begin, to + end, value); });
  return to + count;
}

// `count` copies of a value. Just touching that much fresh memory may take seconds.
template <class T>
std::vector<T> watched_vector(int64_t count, const T& value = {}) {
  std::vector<T> values;
  values.reserve(count);
  watched_ranges(count, [&](int64_t, int64_t end) { values.resize(end, value); });
  return values;
}

}  // namespace graphkiln
