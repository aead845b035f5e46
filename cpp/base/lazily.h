#pragma once

#include <atomic>

namespace graphkiln {

// What the lambda `make` returns, made on first use and kept for good. Threads that race may each
// make it. A local static would wait instead, and in a forked child it could wait for ever.
template <class Make>
const auto& lazily(Make make) {
  using T = decltype(make());
  static constinit std::atomic<const T*> made = nullptr;
  const T* kept = made.load(std::memory_order_acquire);
  if (kept != nullptr) return *kept;
  const T* const mine = new T(make());
  if (made.compare_exchange_strong(kept, mine)) return *mine;
  delete mine;
  return *kept;
}

}  // namespace graphkiln
