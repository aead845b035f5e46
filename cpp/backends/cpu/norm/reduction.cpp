// Sums, means and extremes over axes that are neighbours in memory, in whatever layout.

#include <algorithm>

#include "backends/cpu/microkernels/rows.h"
#include "backends/cpu/registry.h"
#include "base/system/thread_pool.h"
#include "ops/support/axes.h"

namespace graphkiln::cpu {
namespace {

// Long axes are folded in chunks, and then the chunks are. Their size is fixed, so that the order
// of a sum does not depend on the threads.
constexpr int64_t kChunkElements = 16384, kChunkColumns = 1024;

void emit_fold(Binder& binder, const View& x, AxisSplit split, Fold fold, float divisor,
               const View& y) {
  const int64_t width = std::min(split.inner, kChunkColumns);
  const int64_t length = kChunkElements / width;
  const int64_t chunks = ceil_div(split.length, length);
  const View partial =
      chunks == 1 ? y : binder.temporary(x.dtype, {split.outer, chunks, split.inner});
  binder.emit({.kernel = "reduce",
               .reads = {x},
               .writes = {partial},
               .run = [=, divisor = chunks == 1 ? divisor : 1](const Frame& frame) {
                 const int64_t across = ceil_div(split.inner, width);
                 parallel_ranges(
                     split.outer * chunks * across, std::min(length, split.length) * width / 2 + 16,
                     [&](int64_t begin, int64_t end) {
                       for (int64_t task = begin; task < end; ++task) {
                         const int64_t chunk = task / across;
                         const int64_t column = task % across * width;
                         const int64_t first = chunk % chunks * length;
                         routines<RowRoutines>().fold(
                             fold,
                             frame.at(0) + (chunk / chunks * split.length + first) * split.inner +
                                 column,
                             std::min(length, split.length - first), split.inner,
                             std::min(width, split.inner - column), divisor,
                             frame.at(1) + chunk * split.inner + column);
                       }
                     });
               }});
  if (chunks > 1) emit_fold(binder, partial, AxisSplit(partial.shape, 1), fold, divisor, y);
}

template <Fold fold, bool averages = false>
bool bind(Binder& binder) {
  const View x = binder.input(0);
  if (x.dtype != DType::Float32 || x.count() == 0 || x.rank() == 0 || !binder.has(1) ||
      !binder.in(1).constant)
    return false;
  AxisSet reduced;
  for (const int64_t axis : binder.in(1).constant.to_ints())
    reduced.set(normalize_axis(axis, x.rank()));
  if (reduced.none()) return false;

  // Keep the input's order, but bring the reduced axes together behind the first that matters.
  Ints order = x.order();
  const auto start =
      std::ranges::find_if(order, [&](int64_t a) { return reduced[a] && x.shape[a] > 1; });
  const auto stop =
      std::stable_partition(start, order.end(), [&](int64_t a) { return reduced[a]; });
  Shape split{1, 1, 1};
  for (auto axis = order.begin(); axis != order.end(); ++axis)
    split[axis < start ? 0 : axis < stop ? 1 : 2] *= x.shape[*axis];

  Shape kept = x.shape;
  for (size_t axis = 0; axis < kept.size(); ++axis) kept[axis] = reduced[axis] ? 1 : kept[axis];
  View y = binder.temporary(x.dtype, kept, order);
  emit_fold(binder, binder.dense_input(0, order), AxisSplit(split, 1), fold,
            averages ? static_cast<float>(split[1]) : 1, y);
  y.reshape(binder.output_shape());  // only drops axes of one
  binder.set_output(0, y);
  return true;
}

const Registration registered({.kernels = {
                                   {"ReduceSum", bind<Fold::Sum>},
                                   {"ReduceMean", bind<Fold::Sum, true>},
                                   {"ReduceMax", bind<Fold::Max>},
                                   {"ReduceMin", bind<Fold::Min>},
                               }});

}  // namespace
}  // namespace graphkiln::cpu
