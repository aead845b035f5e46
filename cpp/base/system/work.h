#pragma once

#include <cstdint>
#include <initializer_list>

namespace graphkiln {

// A count of operations, as the product of sizes. It stops at 2^58 rather than overflow.
inline int64_t work_of(std::initializer_list<int64_t> sizes) {
  constexpr int64_t most = int64_t{1} << 58;
  int64_t work = 1;
  for (const int64_t size : sizes) {
    if (__builtin_mul_overflow(work, size, &work) || work > most) work = most;
  }
  return work;
}

}  // namespace graphkiln
