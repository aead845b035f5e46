#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "base/system/memory.h"

namespace graphkiln {

// An allocator whose memory counts towards `memory_limit`. Each block holds its own owner, ahead of
// its elements.
template <class T>
struct BudgetAllocator {
  using value_type = T;
  using Owner = std::shared_ptr<void>;

  static T* allocate(size_t count) {
    Owner memory = graphkiln::allocate(sizeof(Owner) + count * sizeof(T));
    auto* const header = static_cast<Owner*>(memory.get());
    return reinterpret_cast<T*>(std::construct_at(header, std::move(memory)) + 1);
  }
  static void deallocate(T* elements, size_t) {
    const Owner last = std::move(reinterpret_cast<Owner*>(elements)[-1]);
  }
  bool operator==(const BudgetAllocator&) const = default;
};

// For a kernel's tables, where a small model can make them large.
template <class T>
using BudgetedVector = std::vector<T, BudgetAllocator<T>>;

}  // namespace graphkiln
