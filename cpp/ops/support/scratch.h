#pragma once

#include <algorithm>

#include "base/system/budget.h"
#include "base/system/work.h"

namespace graphkiln {

// For scratch memory that can be far larger than a kernel's operands.

// About the bytes that a tensor or a map takes beside its elements.
constexpr int64_t kTensorOverhead = 256;

// How many items of `size` entries to take at once: `most`, or fewer if they are large.
inline int64_t items_at_once(int64_t most, int64_t size) {
  constexpr int64_t kEntries = 1 << 20;
  return std::clamp<int64_t>(kEntries / std::max<int64_t>(size, 1), 1, most);
}

// Fails if memory_limit has no room for the product of these sizes, in bytes. Since that is an
// estimate, a modest amount always passes.
inline void expect_scratch(std::initializer_list<int64_t> sizes) {
  constexpr int64_t kModest = 64 << 20;
  const int64_t bytes = work_of(sizes);
  if (bytes > kModest && run_context().budget != nullptr) run_context().budget->expect_room(bytes);
}

}  // namespace graphkiln
