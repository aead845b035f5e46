#include "ops/support/broadcast.h"

#include "base/system/thread_pool.h"
#include "base/tensor/copy.h"

namespace graphkiln {

void for_each_run(const Tensor& result, std::span<const Tensor* const> operands,
                  FunctionRef<void(const Run&)> body) {
  std::vector<Layout> layouts;
  for (const Tensor* operand : operands)
    layouts.push_back(operand->layout().broadcast(result.shape));
  coalesce(layouts);
  const size_t last = layouts[0].rank() - 1;
  const int64_t length = layouts[0].shape[last];
  parallel_ranges(result.count(), 4 * copy_work(operands[0]->dtype),
                  [&](int64_t begin, int64_t end) {
                    for (Run run{.first = begin}; run.first < end; run.first += run.count) {
                      const int64_t row = run.first / length;
                      const int64_t column = run.first % length;
                      run.count = std::min(length - column, end - run.first);
                      for (size_t i = 0; i < layouts.size(); ++i) {
                        run.steps[i] = layouts[i].strides[last];
                        run.offsets[i] = offset_of(layouts[i], row, last) + column * run.steps[i];
                      }
                      body(run);
                    }
                  });
}

void expect_broadcasts_to(const Dims& shape, const Dims& target, std::string_view what) {
  const auto fits = [](const Dim& size, const Dim& full) {
    return !differ(size, 1) || !differ(size, full);
  };
  require(shape.size() <= target.size() &&
              std::equal(shape.rbegin(), shape.rend(), target.rbegin(), fits),
          what, " has shape ", shape, ", which does not broadcast to ", target);
}

}  // namespace graphkiln
