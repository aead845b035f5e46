#include "base/system/budget.h"

#include <utility>

#include "base/error.h"

namespace graphkiln {

struct Budget::Charge {
  std::shared_ptr<Budget> budget;
  size_t bytes;
  std::shared_ptr<void> memory;

  void refund() { budget->used_ -= std::exchange(bytes, 0); }
  void operator()(void*) {
    memory.reset();
    refund();
  }
};

std::shared_ptr<Budget> Budget::retain() {
  Budget* const budget = run_context().budget;
  return budget != nullptr ? budget->shared_from_this() : nullptr;
}

void Budget::check(size_t used, size_t bytes) const {
  if (bytes <= limit_ && used <= limit_ - bytes) return;
  raise(Fault::Resource, cat("it needs ", bytes, " bytes of memory beside the ", used,
                             " in use, but memory_limit is ", limit_));
}

std::shared_ptr<void> Budget::charge(size_t bytes, std::shared_ptr<void> (*allocator)(size_t)) {
  Budget* const budget = run_context().budget;
  if (budget == nullptr) return allocator(bytes);
  size_t used = budget->used_;
  budget->check(used, bytes);
  while (!budget->used_.compare_exchange_weak(used, used + bytes)) budget->check(used, bytes);
  try {
    const std::shared_ptr<void> memory = allocator(bytes);
    return {memory.get(), Charge{retain(), bytes, memory}};
  } catch (const Error&) {
    budget->used_ -= bytes;
    throw;
  }
}

void Budget::discharge(const std::shared_ptr<void>& memory) {
  if (auto* charge = std::get_deleter<Charge>(memory)) charge->refund();
}

}  // namespace graphkiln
