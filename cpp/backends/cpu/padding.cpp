// Pad in whatever order its input's axes lie, so that a channel-last region stays so.

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "ops/resampling.h"

namespace graphkiln::cpu {
namespace {

bool bind(Binder& binder) {
  const View x = binder.input(0);
  const Ints order = x.order();
  const auto is_known = [&](size_t input) {
    return !binder.has(input) || binder.in(input).constant;
  };
  if (!is_plain(x.dtype) || x.is_dense() || !is_known(1) || !is_known(2) || !is_known(3))
    return false;
  const auto constant = [&](size_t input) {
    return binder.has(input) ? binder.in(input).constant : Tensor{};
  };
  const Ints leading = leading_pads(constant(1), constant(3), x.rank());
  Ints before(order.size());
  std::ranges::transform(order, before.begin(), [&](int64_t axis) { return leading[axis]; });
  const View y = binder.output(0, order);
  binder.emit({.kernel = "pad",
               .reads = {binder.dense_input(0, order)},
               .writes = {y},
               .run = [=, &attributes = binder.attributes(), fill = constant(2),
                       from = x.transposed(order).shape,
                       to = y.transposed(order).shape](const Frame& frame) {
                 pad(attributes, {x.dtype, from, frame.operands[0], nullptr}, before, fill,
                     {x.dtype, to, frame.operands[1], nullptr});
               }});
  return true;
}

const Kernels kernels{{"Pad", bind}};

}  // namespace
}  // namespace graphkiln::cpu
