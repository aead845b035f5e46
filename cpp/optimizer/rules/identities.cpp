// Steps that change nothing, and rearrangements that add up to a simpler one.

#include <algorithm>
#include <numeric>

#include "ops/support/axes.h"
#include "optimizer/engine/rule.h"

namespace graphkiln {
namespace {

Value* unchanged(Builder&, const Match& m) { return m["x"]; }

Value* if_same_type(Builder& b, const Match& m) {
  const DType dtype = m["x"]->fact.dtype;
  // A cast between equal float8 types may still saturate infinities.
  return bits_of(dtype) > 8 || is(dtype, Integers | Bools)
             ? (dtype == b.node.output()->fact.dtype ? m["x"] : nullptr)
             : nullptr;
}

Value* if_same_shape(Builder& b, const Match& m) {
  const auto& shape = m["x"]->fact.shape;
  return shape && shape == b.node.output()->fact.shape ? m["x"] : nullptr;
}

// Exporters pad to a multiple of a window, also where the size is one already.
Value* drop_idle_pad(Builder& b, const Match& m) {
  const Ints pads = m["pads"]->constant().to_ints();
  return std::ranges::count(pads, 0) == std::ssize(pads) ? if_same_shape(b, m) : nullptr;
}

// Sizes that are only known in a run must still be checked then.
Value* drop_idle_expand(Builder& b, const Match& m) {
  const auto& target = m["shape"]->fact.elements;
  if (!target || if_same_shape(b, m) == nullptr) return nullptr;
  const auto fits = [](const Dim& asked, const Dim& size) { return asked == 1 || asked == size; };
  const auto sizes = std::span(Builder::shape(m["x"])).last(target->size());
  return std::ranges::equal(*target, sizes, fits) ? m["x"] : nullptr;
}

Ints permutation(const Node& transpose) {
  return permutation_of(transpose.attributes, Builder::shape(transpose.inputs[0]).size());
}

Value* drop_idle_transpose(Builder& b, const Match& m) {
  return m["x"]->fact.shape && std::ranges::is_sorted(permutation(b.node)) ? m["x"] : nullptr;
}

Value* merge_transposes(Builder& b, const Match& m) {
  if (!m.has_ranks()) return nullptr;
  const Ints inner = permutation(m.node("inner"));
  Ints outer = permutation(b.node);
  for (int64_t& axis : outer) axis = inner[axis];
  return b.op("Transpose", {m["x"]}, {{"perm", outer}});
}

// Exporters fold the batch axes into one just to swap the last two.
Value* swap_last_axes_directly(Builder& b, const Match& m) {
  if (!m.has_ranks()) return nullptr;
  Dims shape = Builder::shape(m["x"]);
  const Dims& folded = Builder::shape(m["folded"]);
  const size_t rank = shape.size();
  if (rank < 2 || permutation(m.node("swapped")) != Ints{0, 2, 1}) return nullptr;
  // Of an empty tensor only the final shape matters.
  if (!folded[1].equals_unless_zero(shape[rank - 2]) ||
      !folded[2].equals_unless_zero(shape[rank - 1])) {
    return nullptr;
  }
  std::swap(shape[rank - 2], shape[rank - 1]);
  if (shape != b.node.output()->fact.shape) return nullptr;
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[rank - 2], order[rank - 1]);
  return b.op("Transpose", {m["x"]}, {{"perm", order}});
}

// A target computed from the input's own shape can be spelt with zeros, and the computation dies.
Value* fix_reshape_target(Builder& b, const Match& m) {
  const auto& requested = m["shape"]->fact.elements;
  const auto& input = m["x"]->fact.shape;
  if (m["shape"]->constant() || !requested || !input) return nullptr;
  Ints target;
  for (const Dim& dim : *requested) {
    const bool copies = target.size() < input->size() && dim == (*input)[target.size()];
    if (!copies && (!dim.is_constant() || dim == 0)) return nullptr;
    target.push_back(copies ? 0 : dim.value());
  }
  return b.op("Reshape", {m["x"], b.ints(target)});
}

const Simplifications registered{
    {"identity", {"Identity(x)", "Concat(x)", "Mul(x, 1)", "Div(x, 1)", "Pow(x, 1)"}, unchanged, 2},
    {"idle-cast", {"Cast(x)"}, if_same_type},
    {"idle-reshape",
     {"Reshape(x, shape)", "Flatten(x)", "Slice(x, start, end, axes?)",
      "Slice(x, start, end, axes?, 1)"},
     if_same_shape,
     2},
    {"idle-pad", {"Pad(x, $pads, value?, axes?)"}, drop_idle_pad},
    {"idle-expand", {"Expand(x, shape)"}, drop_idle_expand},
    {"idle-transpose", {"Transpose(x)"}, drop_idle_transpose, 2},
    {"merge-transposes", {"Transpose(inner:Transpose(x))"}, merge_transposes},
    {"batched-transpose",
     {"Reshape(swapped:Transpose(folded:Reshape(x, inner)), outer)"},
     swap_last_axes_directly,
     1},
    {"reshape-target", {"Reshape(x, shape)"}, fix_reshape_target},
};

}  // namespace
}  // namespace graphkiln
