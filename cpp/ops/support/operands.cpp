#include "ops/support/operands.h"

#include <algorithm>

#include "ops/support/axes.h"
#include "ops/support/indexing.h"

namespace graphkiln {

const Dims& image_shape(Inference& rule) {
  const Dims& shape = rule.shape(0);
  require(shape.size() >= 3, "its input has shape ", shape, ", but needs at least 3 axes");
  return shape;
}

void expect_shape(Inference& rule, size_t input, const Dims& expected) {
  if (!rule.has(input) || !rule.in(input).shape) return;
  const Dims& shape = rule.shape(input);
  require(std::ranges::equal(shape, expected, std::not_fn(differ)), "its input ", input,
          " has shape ", shape, ", but needs ", expected);
}

Ints normalized_axes(Ints axes, size_t rank) {
  axis_set(axes, rank);
  for (int64_t& axis : axes) axis = static_cast<int64_t>(normalize_axis(axis, rank));
  return axes;
}

Ints listed_axes(const Attributes& attributes, size_t rank) {
  return normalized_axes(attributes.ints("axes", first_integers(static_cast<int64_t>(rank))), rank);
}

}  // namespace graphkiln
