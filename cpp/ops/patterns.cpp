// Operators that write a regular pattern: ramps, diagonals and triangles.

#include <cmath>

#include "ops/call.h"
#include "ops/inference.h"

namespace graphkiln {
namespace {

void infer_range(Inference& rule) {
  rule.set_shape(unknown_dims(1));
  for (size_t i = 0; i < 3; ++i) {
    rule.expect_same_types(0, i);
    require(!differ(product(rule.shape(i)), 1), "its input ", i, " must be one number");
  }
  if (is(rule.dtype(0), Floats)) {
    const auto number = [&](size_t input) { return rule.tensor(input).to_double(); };
    const double length = std::ceil((number(1) - number(0)) / number(2));
    require(number(2) != 0 && length < 0x1p62, "cannot count from ", number(0), " to ", number(1),
            " in steps of ", number(2));
    return rule.set_shape({static_cast<int64_t>(std::max(length, 0.0))});
  }
  const Dim start = rule.elements(0)[0];
  const Dim limit = rule.elements(1)[0];
  const Dim step = rule.elements(2)[0];
  if (!step.is_constant()) return;
  require(step != 0, "its step is zero");
  const Dim length = max((limit - start - (step.value() > 0 ? 1 : -1)) / step + 1, 0);
  rule.set_shape({length});
  if (start.is_constant() || !length.is_constant() || length.value() > Fact::kMostElements) return;
  Dims& elements = rule.out().elements.emplace();
  for (int64_t i = 0; i < length.value(); ++i) elements.push_back(start + step * i);
}

void range(Call& call) {
  dispatch_numbers(call.in(0).dtype, [&]<class T>() {
    const T start = *call.in(0).as<T>();
    const T step = *call.in(2).as<T>();
    const std::span<T> y = call.out().span<T>();
    for (size_t i = 0; i < y.size(); ++i) y[i] = start + static_cast<T>(i) * step;
  });
}

const Operators registered{
    {.name = "Range",
     .inputs = {3},
     .types = Numbers,
     .flags = Widens,
     .infer = infer_range,
     .kernel = range},
};

}  // namespace
}  // namespace graphkiln
