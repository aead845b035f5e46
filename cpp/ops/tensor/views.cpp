// Operators that only rearrange elements. In a run they are strides, and cost nothing.

#include <algorithm>
#include <numeric>

#include "ops/core/inference.h"
#include "ops/support/axes.h"

namespace graphkiln {
namespace {

Shape shape_of(Inference& rule, size_t output) {
  return rule.out(output).concrete_shape().value_or(Shape{});
}

void set_new_shape(Inference& rule, Dims shape) {
  rule.set_shape(std::move(shape));
  rule.out().elements = rule.in(0).elements;
}

bool view_reshaped(Inference& rule, size_t, Layout& layout) {
  return layout.reshape(shape_of(rule, 0));
}

void infer_identity(Inference& rule) {
  rule.out() = rule.in(0);
  rule.out().constant = {};
}

// The size of the result's axis, for a size in a Reshape's target that only a run knows. That may
// turn out to be -1, or a zero that copies the input's axis.
Dim resolved(const Dim& size, const std::optional<Dims>& input, size_t axis, bool zero_copies) {
  const bool exists = input && axis < input->size();
  if (exists && size == (*input)[axis]) return size;
  if (!size.is_non_negative()) return Dim::unknown();
  // A zero with no axis to copy is an error.
  if (!zero_copies || (input && !exists)) return size;
  return nonzero_or(size, input ? (*input)[axis] : Dim::unknown());
}

// A size is literal after all if its zero would leave no elements, and no other axis can be empty.
void settle_by_count(Dims& shape, const Dims& requested, const Dim& count) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Dim& size = requested[axis];
    if (size.is_constant() || !size.is_non_negative() || !count.vanishes_with(size)) continue;
    const auto is_filled = [&](const Dim& other) {
      return &other == &shape[axis] || other.is_positive() || size.rules_out_zero(other);
    };
    if (std::ranges::all_of(shape, is_filled)) shape[axis] = size;
  }
}

void infer_reshape(Inference& rule) {
  const Dims requested = rule.elements(1);
  const auto& input = rule.in(0).shape;
  const bool zero_copies = !rule.attributes.flag("allowzero");
  Dims shape = requested;
  std::optional<size_t> free_axis;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    Dim& dim = shape[axis];
    if (dim == -1) {
      require(!free_axis, "the shape ", requested, " has more than one -1");
      free_axis = axis;
      dim = 1;
    } else if (dim == 0 && zero_copies) {
      require(!input || axis < input->size(), "the shape ", requested,
              " copies an axis that is missing");
      dim = input ? (*input)[axis] : Dim::unknown();
    } else if (!dim.is_constant()) {
      dim = resolved(dim, input, axis, zero_copies);
    }
    require(dim.is_non_negative() || !dim.is_constant(), "cannot reshape to ", requested);
  }
  if (input) {
    const Dim count = product(*input);
    if (!free_axis) settle_by_count(shape, requested, count);
    const Dim given = product(shape);
    if (free_axis && given != 0) shape[*free_axis] = count / given;
    const bool ambiguous = free_axis && given == 0;
    if (ambiguous || differ(product(shape), count))
      fail("cannot reshape ", *input, " to ", requested);
  } else if (free_axis) {
    shape[*free_axis] = Dim::unknown();
  }
  set_new_shape(rule, std::move(shape));
}

void infer_flatten(Inference& rule) {
  rule.set_shape(unknown_dims(2));
  const std::span<const Dim> shape = rule.shape(0);
  const bool at_end = rule.attributes.integer("axis", 1) == std::ssize(shape);
  const size_t axis = at_end ? shape.size() : rule.axis(1);
  set_new_shape(rule, {product(shape.first(axis)), product(shape.subspan(axis))});
}

void infer_squeeze(Inference& rule) {
  const Dims& input = rule.shape(0);
  const Ints axes = rule.has(1) ? rule.ints(1) : Ints{};
  AxisSet named;  // as in ONNX Runtime, they may repeat
  for (const int64_t axis : axes) named.set(normalize_axis(axis, input.size()));
  Dims shape;
  for (size_t axis = 0; axis < input.size(); ++axis) {
    if (axes.empty() && !input[axis].is_constant()) Inference::postpone();
    if (named[axis]) require(!differ(input[axis], 1), "cannot squeeze axis ", axis, " of ", input);
    if (axes.empty() ? input[axis] != 1 : !named[axis]) shape.push_back(input[axis]);
  }
  set_new_shape(rule, std::move(shape));
}

void infer_unsqueeze(Inference& rule) {
  const Ints axes = rule.ints(1);
  Dims shape(rule.rank(0) + axes.size());
  const AxisSet added = axis_set(axes, shape.size());
  auto source = rule.shape(0).begin();
  for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = added[axis] ? 1 : *source++;
  set_new_shape(rule, std::move(shape));
}

void infer_transpose(Inference& rule) {
  if (const size_t rank = rule.attributes.ints("perm").size(); rank > 0 && !rule.in(0).shape)
    rule.set_shape(unknown_dims(rank));
  Dims shape;
  for (const int64_t axis : permutation_of(rule.attributes, rule.rank(0)))
    shape.push_back(rule.shape(0)[axis]);
  rule.set_shape(std::move(shape));
}

bool view_transposed(Inference& rule, size_t, Layout& layout) {
  layout = layout.transposed(permutation_of(rule.attributes, layout.rank()));
  return true;
}

void infer_expand(Inference& rule) {
  Dims target = rule.elements(1);
  for (const Dim& dim : target)
    require(!dim.is_constant() || dim.value() >= 0, "cannot expand to ", target);
  rule.set_shape(broadcast(rule.shape(0), target));
  // `settle` drops these unless the count is unchanged.
  rule.out().elements = rule.in(0).elements;
}

bool view_expanded(Inference& rule, size_t, Layout& layout) {
  layout = layout.broadcast(shape_of(rule, 0));
  return true;
}

// No axis is this long, and sums of such numbers do not overflow.
constexpr int64_t kBeyondAnyAxis = int64_t{1} << 60;

struct AxisSlice {
  size_t axis;
  Dim start, length;
  int64_t step;
};

// Resolves an index that may count from the end, and clamps it.
Dim clamped(const Dim& index, const Dim& size, const Dim& low, const Dim& high) {
  // Exporters spell "to the end" as a huge number.
  if (index.is_constant()) {
    if (index.value() >= kBeyondAnyAxis) return high;
    if (index.value() <= -kBeyondAnyAxis) return min(low, high);
  }
  if (index.is_non_negative()) return min(index, high);
  return index.is_constant() ? min(max(index + size, low), high) : Dim::unknown_integer();
}

std::vector<AxisSlice> slices_of(Inference& rule) {
  const Dims& shape = rule.shape(0);
  const Dims starts = rule.elements(1);
  const Dims ends = rule.elements(2);
  Ints axes(starts.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (rule.has(3)) axes = rule.ints(3);
  const Ints steps = rule.has(4) ? rule.ints(4) : Ints(starts.size(), 1);
  require(
      ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
      "its starts, ends, axes and steps differ in length");
  axis_set(axes, shape.size());
  std::vector<AxisSlice> slices;
  for (size_t i = 0; i < axes.size(); ++i) {
    require(steps[i] != 0, "a step is zero");
    const size_t axis = normalize_axis(axes[i], shape.size());
    const Dim& size = shape[axis];
    const int64_t step = std::clamp(steps[i], -kBeyondAnyAxis, kBeyondAnyAxis);
    const Dim last = step > 0 ? size : size - 1;
    const Dim start = clamped(starts[i], size, 0, last);
    const Dim end = clamped(ends[i], size, step > 0 ? 0 : -1, last);
    const Dim span = max(step > 0 ? end - start : start - end, 0);
    slices.push_back({axis, start, ceil_div(span, Dim(std::abs(step))), step});
  }
  return slices;
}

void infer_slice(Inference& rule) {
  rule.set_shape(unknown_dims(rule.rank(0)));
  Dims shape = rule.shape(0);
  const std::vector<AxisSlice> slices = slices_of(rule);
  for (const AxisSlice& slice : slices) shape[slice.axis] = slice.length;
  rule.set_shape(shape);
  const auto& elements = rule.in(0).elements;
  if (!elements || shape.size() != 1 || slices.empty()) return;
  const auto& [axis, start, length, step] = slices[0];
  if (!start.is_constant() || !length.is_constant()) return;
  Dims& picked = rule.out().elements.emplace();
  for (int64_t i = 0; i < length.value(); ++i)
    picked.push_back((*elements)[start.value() + i * step]);
}

bool view_sliced(Inference& rule, size_t, Layout& layout) {
  for (const auto& [axis, start, length, step] : slices_of(rule)) {
    layout.shape[axis] = length.value();
    if (length.value() > 0) layout.offset += start.value() * layout.strides[axis];
    if (length.value() > 1) layout.strides[axis] *= step;
  }
  return true;
}

void infer_split(Inference& rule) {
  Dims shape = rule.shape(0);
  const size_t axis = rule.axis(0);
  const Dim total = shape[axis];
  const auto parts = static_cast<int64_t>(rule.output_count());
  require(rule.attributes.integer("num_outputs", parts) == parts, "num_outputs is not ", parts);
  Dims sizes = rule.has(1) ? rule.elements(1) : Dims{};
  if (sizes.empty()) {
    sizes.assign(parts, ceil_div(total, Dim(parts)));
    sizes.back() = total - sizes[0] * (parts - 1);
  }
  if (std::ssize(sizes) != parts ||
      differ(std::accumulate(sizes.begin(), sizes.end(), Dim()), total)) {
    fail("cannot split an axis of ", total, " into ", parts, " parts of ", sizes);
  }
  for (int64_t i = 0; i < parts; ++i) {
    shape[axis] = sizes[i];
    rule.set_shape(i, shape);
  }
}

bool view_split(Inference& rule, size_t output, Layout& layout) {
  const size_t axis = rule.axis(0);
  for (size_t i = 0; i < output; ++i) {
    if (const auto& shape = rule.out(i).shape)
      layout.offset += (*shape)[axis].value() * layout.strides[axis];
  }
  layout.shape = shape_of(rule, output);
  return true;
}

const Operators registered{
    {.name = "Identity",
     .types = Anything,
     .infer = infer_identity,
     .view = [](Inference&, size_t, Layout&) { return true; }},
    {.name = "Reshape", .inputs = {2}, .infer = infer_reshape, .view = view_reshaped},
    {.name = "Flatten", .infer = infer_flatten, .view = view_reshaped},
    {.name = "Squeeze", .inputs = {1, 2}, .infer = infer_squeeze, .view = view_reshaped},
    {.name = "Unsqueeze", .inputs = {2}, .infer = infer_unsqueeze, .view = view_reshaped},
    {.name = "Transpose", .infer = infer_transpose, .view = view_transposed},
    {.name = "Expand", .inputs = {2}, .infer = infer_expand, .view = view_expanded},
    {.name = "Slice", .inputs = {3, 5}, .infer = infer_slice, .view = view_sliced},
    {.name = "Split",
     .inputs = {1, 2},
     .outputs = {1, kMany},
     .infer = infer_split,
     .view = view_split},
};

}  // namespace
}  // namespace graphkiln
