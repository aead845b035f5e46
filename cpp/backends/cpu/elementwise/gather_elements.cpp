// GatherElements along rows, with indices that may be repeated by their strides, as the relative
// positions of all heads are.

#include "backends/cpu/registry.h"
#include "base/system/thread_pool.h"
#include "ops/support/axes.h"
#include "ops/support/indexing.h"

namespace graphkiln::cpu {
namespace {

bool bind_gather_elements(Binder& binder) {
  const View x = binder.input(0);
  const View indices = binder.input(1);
  if (x.dtype != DType::Float32 || indices.dtype != DType::Int64 || x.rank() == 0 ||
      normalize_axis(binder.attributes().integer("axis", 0), x.rank()) + 1 != x.rank() ||
      x.strides.back() != 1 || indices.strides.back() != 1) {
    return false;
  }
  const auto run = [indices, data = Layout{indices.shape, x.strides},
                    size = x.shape.back()](const Frame& frame) {
    const int64_t width = indices.shape.back();
    parallel_ranges(indices.count(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin / width; row * width < end; ++row) {
        const float* const from = frame.at(0) + offset_of(data, row, data.rank() - 1);
        const int64_t* const picks =
            frame.at<int64_t>(1) + offset_of(indices, row, data.rank() - 1);
        float* const to = frame.at(2) + row * width;
        const int64_t last = std::min(width, end - row * width);
#pragma GCC unroll 4
        for (int64_t i = std::max<int64_t>(begin - row * width, 0), n = size; i < last; ++i) {
          const bool is_plain = static_cast<uint64_t>(picks[i]) < static_cast<uint64_t>(n);
          to[i] = from[__builtin_expect(is_plain, true) ? picks[i] : checked_index(picks[i], n)];
        }
      }
    });
  };
  binder.emit({.kernel = "gather-elements",
               .reads = {x, indices},
               .writes = {binder.output()},
               .run = run});
  return true;
}

const Registration registered({.kernels = {{"GatherElements", bind_gather_elements}}});

}  // namespace
}  // namespace graphkiln::cpu
