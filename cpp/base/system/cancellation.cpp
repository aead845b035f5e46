#include "base/system/cancellation.h"

#include <ctime>
#include <utility>

namespace graphkiln {
namespace {

// Good to a few milliseconds, and cheap enough to read at every step.
double now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

Cancellation::Cancellation(double seconds, std::function<void()> poll)
    : period_(seconds), due_(now() + seconds), poll_(std::move(poll)) {}

void check_cancelled() {
  const double time = now();
  for (Cancellation* c = run_context().cancellation; c != nullptr;
       c = c->scope_.outer().cancellation) {
    if (time < c->due_) continue;
    c->poll_();
    // A poll may wait longer than a period. One that throws stays due, in case that is caught.
    c->due_ = now() + c->period_;
  }
}

}  // namespace graphkiln
