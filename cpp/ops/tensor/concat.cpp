// Joins tensors along an axis.

#include "base/tensor/copy.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"

namespace graphkiln {
namespace {

// The result's size on a `side`, which is any axis but the joined one. An operand of length zero
// adds nothing, so as in ONNX Runtime its sides do not count, unless all operands are such.
Dim side_of(Inference& rule, size_t axis, size_t side) {
  const Dim& first = rule.shape(0)[side];
  const auto refuse = [&](size_t other) {
    fail("cannot join shapes ", rule.shape(0), " and ", rule.shape(other), " on axis ", axis);
  };
  std::optional<Dim> certain, likely;  // from operands that are never empty, and that may not be
  std::optional<size_t> misfit;
  bool all_equal = true, all_empty = true, disputed = false;
  for (size_t i = 0; i < rule.input_count(); ++i) {
    const Dim &length = rule.shape(i)[axis], &size = rule.shape(i)[side];
    all_equal &= size == first;
    all_empty &= length == 0;
    if (differ(size, first)) misfit = i;
    if (length.is_positive()) {
      if (certain && differ(*certain, size)) refuse(misfit.value_or(i));
      certain = unify(certain.value_or(size), size, "sizes");
    } else if (length != 0 && size.is_constant()) {
      disputed |= differ(likely.value_or(size), size);
      likely = size;
    }
  }
  Dim size = all_equal || all_empty ? first : certain ? *certain : Dim::unknown();
  // A cache's number of heads must stay known. So a size that the model fixes for an operand is
  // taken for the result's, and a run in which that is false fails.
  if (!size.is_constant() && likely && !disputed) size = *likely;
  const auto& promised = rule.node.output()->fact.shape;
  if (misfit && promised && side < promised->size() && differ((*promised)[side], size))
    refuse(*misfit);
  return size;
}

void infer_concat(Inference& rule) {
  for (size_t i = 1; i < rule.input_count(); ++i) {
    rule.expect_same_types(0, i);
    // Any operand tells the rank.
    const auto &first = rule.in(0).shape, &next = rule.in(i).shape;
    if (first.has_value() != next.has_value())
      rule.set_shape(unknown_dims(rule.rank(first ? 0 : i)));
  }
  Dims shape(rule.rank(0));
  const size_t axis = normalize_axis(rule.attributes.get<int64_t>("axis"), shape.size());
  auto elements = axis == 0 ? std::optional(Dims{}) : std::nullopt;
  for (size_t i = 0; i < rule.input_count(); ++i) {
    shape[axis] = shape[axis] + rule.shape(i, shape.size())[axis];
    const auto& more = rule.in(i).elements;
    if (!more) elements.reset();
    if (elements) elements->insert(elements->end(), more->begin(), more->end());
  }
  for (size_t side = 0; side < shape.size(); ++side) {
    if (side != axis) shape[side] = side_of(rule, axis, side);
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
