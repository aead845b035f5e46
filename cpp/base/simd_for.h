#pragma once

#include <cstdint>

namespace graphkiln {

// Calls `body(i)` for each index below `count`. No step may write what another reads or writes. At
// -O2, GCC only vectorizes loops of a known length that need no test for overlap.
[[gnu::always_inline]] inline void simd_for(int64_t count, auto body) {
  constexpr int64_t kBlock = 16;
  int64_t first = 0;
  for (; first + kBlock <= count; first += kBlock) {
#ifndef __clang__
#pragma GCC ivdep
#pragma GCC unroll 4
#endif
    for (int64_t i = 0; i < kBlock; ++i) body(first + i);
  }
  for (; first < count; ++first) body(first);
}

}  // namespace graphkiln
