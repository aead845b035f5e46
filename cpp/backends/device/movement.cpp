// The functions of arrays.h that only move elements.

#include <algorithm>
#include <array>
#include <numeric>

#include "backends/device/arrays.h"

namespace graphkiln::device {
namespace {

bool runs_backwards(const Array& x) {
  return std::ranges::any_of(x.strides, [](int64_t stride) { return stride < 0; });
}

Array flipped(const Array& x, size_t axis) {
  Layout layout = x;
  layout.offset = (x.shape[axis] - 1) * x.strides[axis];
  layout.strides[axis] *= -1;
  return x.with(layout);
}

Array as_integers(const Array& x) {
  for (const DType dtype : {DType::UInt8, DType::Int16, DType::Int32, DType::Int64}) {
    if (size_of(dtype) == size_of(x.dtype)) return x.as(dtype);
  }
  return x;
}

}  // namespace

Ints axes_between(size_t begin, size_t end) {
  Ints axes(end - begin);
  std::iota(axes.begin(), axes.end(), begin);
  return axes;
}

Array carried_by(const char* name, const Array& x) {
  const Array bits = as_integers(x);
  return !x.emitter->can(name, x.dtype) && x.emitter->can(name, bits.dtype) ? bits : x;
}

void copy(const Array& from, const Array& to) {
  Emitter& e = *to.emitter;
  if (e.rehearsing() || to.count() == 0) return;  // there is always a way
  const Array whole = broadcast(forwards(from), to.shape);
  const Ints order = to.order();
  std::array<Layout, 2> layouts{whole.transposed(order), to.transposed(order)};
  coalesce(layouts);
  const Array source = whole.with(layouts[0]);
  Array target = to.with(layouts[1]);
  if (source.is_dense() && target.is_dense()) return e.copy_rows(source, target);

  // As integers, since computing with floats may change their bits.
  const Array bits = as_integers(source);
  const Array carried = carried_by("Copy", source);
  if (!e.can("Copy", carried.dtype) && !e.can("Cast", bits.dtype) && !e.can("Add", bits.dtype))
    return e.copy_rows(source, target);
  const auto by = [&](const char* name, const Array& x, const std::vector<Argument>& more) {
    std::vector<Argument> arguments{x};
    arguments.insert(arguments.end(), more.begin(), more.end());
    e.call(name, arguments, {target.as(x.dtype)});
    return target;
  };
  e.fastest(
      "copy", {source, target},
      {[&] { return by("Copy", carried, {int64_t{0}}); }, [&] { return by("Cast", bits, {}); },
       [&] { return by("Add", bits, {broadcast(like(bits, 0), bits.shape)}); }});
}

Array dense(const Array& x, const Ints& order) {
  if (x.is_dense(order)) return x.with(Layout::dense(x.shape, order));
  Array result = x.emitter->temporary(x.dtype, x.shape, order);
  copy(x, result);
  return result;
}

Array transposed(const Array& x, const Ints& permutation) {
  return x.with(x.transposed(permutation));
}

Array reversed(const Array& x, size_t axis) {
  if (x.emitter->rehearsing()) return x;  // there is always a way
  Ints indices = axes_between(0, x.shape[axis]);
  std::ranges::reverse(indices);
  return take(x, axis, indices);
}

Array forwards(const Array& x) {
  if (!runs_backwards(x)) return x;
  Array result = x;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (x.strides[axis] < 0) result = flipped(result, axis);
  }
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (x.strides[axis] < 0 && x.shape[axis] > 1) result = reversed(result, axis);
  }
  return result;
}

Array reshaped(const Array& x, const Shape& shape) {
  if (x.emitter->rehearsing()) return x.with(Layout::dense(shape));
  require(x.count() == count_of(shape), "cannot reshape ", x.shape, " to ", shape);
  Layout layout = x;
  return layout.reshape(shape) ? x.with(layout) : dense(x).with(Layout::dense(shape));
}

Array broadcast(const Array& x, const Shape& shape) {
  return x.with(x.emitter->rehearsing() ? Layout::dense(shape) : x.Layout::broadcast(shape));
}

Array slice(const Array& x, size_t axis, int64_t start, int64_t length) {
  Layout layout = x;
  layout.offset = start * x.strides[axis];
  layout.shape[axis] = length;
  return x.with(layout);
}

Array padded(const Array& x, const Ints& before, const Ints& after, const Array& fill) {
  Shape shape = x.shape;
  bool grows = false;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    shape[axis] = std::max<int64_t>(shape[axis] + before[axis] + after[axis], 0);
    grows = grows || before[axis] > 0 || after[axis] > 0;
  }
  Array result = grows ? x.emitter->temporary(x.dtype, shape, x.order()) : x;
  Array source = x;
  Array target = result;
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t cut = std::max<int64_t>(-before[axis], 0);
    const int64_t kept =
        std::max<int64_t>(x.shape[axis] - cut + std::min<int64_t>(after[axis], 0), 0);
    source = slice(source, axis, cut, kept);
    target = slice(target, axis, std::max<int64_t>(before[axis], 0), kept);
  }
  if (!grows) return source;
  copy(fill, result);
  copy(source, target);
  return result;
}

Array take(const Array& x, size_t axis, const Array& indices) {
  const Array source = carried_by("IndexSelect", dense(x));
  Shape shape = x.shape;
  shape[axis] = indices.count();
  const Array result = x.emitter->temporary(source.dtype, shape);
  if (x.count() == 0) return result.as(x.dtype);  // any index fails its check
  // The trial's three axes, whatever the rank.
  const AxisSplit split(shape, axis);
  x.emitter->call(
      "IndexSelect",
      {reshaped(source, {split.outer, x.shape[axis], split.inner}), indices, int64_t{1}},
      {reshaped(result, {split.outer, split.length, split.inner})});
  return result.as(x.dtype);
}

Array take(const Array& x, size_t axis, const Ints& indices) {
  Emitter& e = *x.emitter;
  if (indices.size() == 1) return slice(x, axis, indices[0], 1);
  if (e.can("IndexSelect", carried_by("IndexSelect", x).dtype)) {
    return take(x, axis, e.constant(Tensor::of(indices)));
  }
  Shape shape = x.shape;
  shape[axis] = std::ssize(indices);
  Array result = e.temporary(x.dtype, shape);
  for (int64_t i = 0; i < shape[axis]; ++i) {
    copy(slice(x, axis, indices[i], 1), slice(result, axis, i, 1));
  }
  return result;
}

}  // namespace graphkiln::device
