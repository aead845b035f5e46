#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

namespace graphkiln {

// A limit on the bytes that `allocate` and `allocate_pages` have out at once.
class Budget {
 public:
  explicit Budget(size_t limit) : limit_(limit) {}

  // While it lives, this thread's allocations are charged to a budget, or to none if that is null.
  class Scope {
   public:
    explicit Scope(std::shared_ptr<Budget> budget);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    std::shared_ptr<Budget> previous_;
  };
  static const std::shared_ptr<Budget>& current();

  bool has_room(size_t bytes) const { return bytes <= limit_ - used_; }
  // Fails if this many more bytes would pass the limit.
  void expect_room(size_t bytes) const { check(used_, bytes); }
  // Calls `allocator` if the current budget has room. The bytes count until they are freed.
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
