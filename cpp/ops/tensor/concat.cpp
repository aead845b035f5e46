// Joins tensors along an axis.

#include "base/tensor/copy.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"

namespace graphkiln {
namespace {

void infer_concat(Inference& rule) {
  for (size_t i = 1; i < rule.input_count(); ++i) rule.expect_same_types(0, i);
  Dims shape = rule.shape(0);
  const size_t axis = normalize_axis(rule.attributes.get<int64_t>("axis"), shape.size());
  auto elements = axis == 0 ? rule.in(0).elements : std::nullopt;
  for (size_t i = 1; i < rule.input_count(); ++i) {
    const Dims& next = rule.shape(i, shape.size());
    for (size_t a = 0; a < shape.size(); ++a) {
      require(a == axis || !differ(shape[a], next[a]), "cannot join shapes ", rule.shape(0),
              " and ", next, " on axis ", axis);
      shape[a] = a == axis ? shape[a] + next[a] : unify(shape[a], next[a], "sizes");
    }
    const auto& more = rule.in(i).elements;
    if (!more) elements.reset();
    if (elements) elements->insert(elements->end(), more->begin(), more->end());
  }
  rule.set_shape(std::move(shape));
  rule.out().elements = std::move(elements);
}

void concat(Call& call) {
  const size_t axis = call.axis(0);
  Layout part = call.out().layout();
  for (size_t i = 0; i < call.input_count(); ++i) {
    const Tensor& input = call.in(i);
    part.shape = input.shape;
    StridedCopy(input.dtype, input.layout(), part)(input.data, call.out().data);
    part.offset += input.shape[axis] * part.strides[axis];
  }
}

const Operators registered{
    {.name = "Concat", .inputs = {1, kMany}, .infer = infer_concat, .kernel = concat},
};

}  // namespace
}  // namespace graphkiln
