#include "base/system/watch.h"

#include <ctime>
#include <utility>

namespace graphkiln {
namespace {

thread_local Watch* innermost = nullptr;

// Good to a few milliseconds, and cheap enough to read at every step.
double now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

Watch::Watch(double seconds, std::function<void()> look)
    : period_(seconds),
      due_(now() + seconds),
      look_(std::move(look)),
      outer_(std::exchange(innermost, this)) {}

Watch::~Watch() { innermost = outer_; }

void Watch::check() {
  const double time = now();
  for (Watch* watch = innermost; watch != nullptr; watch = watch->outer_) {
    if (time < watch->due_) continue;
    watch->look_();
    // A look may wait longer than a period. One that throws stays due, in case that is caught.
    watch->due_ = now() + watch->period_;
  }
}

}  // namespace graphkiln
