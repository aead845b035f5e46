#pragma once

#include <algorithm>
#include <vector>

#include "base/function_ref.h"
#include "ops/nn/window.h"

namespace graphkiln {

// Turns a window of any rank into loops over rows, with the padding already cut away. Positions and
// taps are row-major indices into one channel's plane and into the kernel.
class Sweep {
 public:
  // One tap meets `count` consecutive outputs. Its inputs lie `step` apart.
  struct Run {
    int64_t tap, output, input, count;
  };
  // The outputs from `begin` to `end`, and all that they read.
  struct Tile {
    int64_t begin, end;
    std::vector<Run> runs;
  };

  explicit Sweep(std::vector<WindowAxis> window);

  Tile tile(int64_t begin, int64_t end) const;
  // Calls `body(plane, tile)` in parallel, on tiles of at most `width` outputs. Each output holds
  // `reads` values per tap, and spends `uses` operations on each value.
  void for_each_tile(int64_t planes, int64_t width, int64_t reads, int64_t uses,
                     FunctionRef<void(int64_t, const Tile&)> body) const;

  std::vector<WindowAxis> axes;
  int64_t inputs = 1, outputs = 1, taps = 1, step;

 private:
  void add_runs(size_t axis, const Ints& position, Run row, std::vector<Run>& runs) const;
};

// The steps `i` below `count` for which `start + i * step` lies in [0, size).
struct Inside {
  int64_t first, last;
  Inside(int64_t start, int64_t step, int64_t count, int64_t size)
      : first(start < 0 ? std::min(count, ceil_div(-start, step)) : 0),
        last(start < size ? std::min(count, ceil_div(size - start, step)) : 0) {}
  int64_t count() const { return std::max<int64_t>(last - first, 0); }
};

// How many elements each window averages. What hangs over the padding never counts.
std::vector<double> window_sizes(const std::vector<WindowAxis>& axes, bool with_padding);

}  // namespace graphkiln
