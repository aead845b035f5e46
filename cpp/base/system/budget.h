#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "base/system/run_context.h"

namespace graphkiln {

// A limit on the bytes that `allocate` and `allocate_pages` have out at once.
class Budget : public std::enable_shared_from_this<Budget> {
 public:
  explicit Budget(size_t limit) : limit_(limit) {}

  // A share in the context's budget, or null if it has none.
  static std::shared_ptr<Budget> retain();

  bool has_room(size_t bytes) const { return bytes <= limit_ - used_; }
  // Fails if this many more bytes would pass the limit.
  void expect_room(size_t bytes) const { check(used_, bytes); }
  // Calls `allocator` if the context's budget has room. The bytes count until they are freed.
  static std::shared_ptr<void> charge(size_t bytes, std::shared_ptr<void> (*allocator)(size_t));
  // Stops counting memory that has become the caller's.
  static void discharge(const std::shared_ptr<void>& memory);

 private:
  struct Charge;
  void check(size_t used, size_t bytes) const;

  size_t limit_;
  std::atomic<size_t> used_ = 0;
};

}  // namespace graphkiln
