#include "base/system/fork.h"

#include <pthread.h>

namespace graphkiln {
namespace {

// Both change only in a new child, which has one thread.
constinit unsigned generation = 0;
constinit std::recursive_mutex adopting;

void start_child() {
  ++generation;
  abandon(adopting);
}

const int registered = pthread_atfork(nullptr, nullptr, start_child);

}  // namespace

Mutex::Mutex(std::function<void()> repair) : repair_(std::move(repair)), generation_(generation) {}

void Mutex::adopt() {
  if (generation_.load(std::memory_order_acquire) == generation) return;
  const std::scoped_lock lock(adopting);
  if (generation_ == generation) return;
  if (holds_.exchange(0) > 0) repair_();
  abandon(mutex_);
  generation_ = generation;
}

void Mutex::lock() {
  adopt();
  mutex_.lock();
  ++holds_;
}

void Mutex::unlock() {
  // The thread that forked may itself hold it, and then leaves all in order.
  if (generation_ != generation) return static_cast<void>(--holds_);
  if (holds_ == 0) return;
  --holds_;
  mutex_.unlock();
}

}  // namespace graphkiln
