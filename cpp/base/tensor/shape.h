#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace graphkiln {

using Ints = std::vector<int64_t>;
using Shape = Ints;

constexpr size_t kMaxRank = 32;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The number of elements. Fails on negative sizes, and on overflow even beside a zero.
int64_t count_of(std::span<const int64_t> shape);

// Strides without gaps. `order` lists the axes from outermost to innermost; row-major if empty.
Ints dense_strides(const Shape& shape, const Ints& order = {});

// Checks an axis that may count from the end, and returns it counted from the start.
size_t normalize_axis(int64_t axis, size_t rank);

// Where the elements of a tensor lie in a buffer, in elements.
struct Layout {
  Shape shape;
  Ints strides;
  int64_t offset = 0;

  static Layout dense(const Shape& shape, const Ints& order = {});
  size_t rank() const { return shape.size(); }
  int64_t count() const { return count_of(shape); }
  bool is_dense(const Ints& order = {}) const;
  // Axes by falling stride.
  Ints order() const;
  Layout transposed(const Ints& permutation) const;
  // Repeats elements by zero strides, as NumPy's broadcasting does.
  Layout broadcast(const Shape& target) const;
  // Gives the same elements a new shape, if strides can express that.
  bool reshape(const Shape& target);
  bool operator==(const Layout&) const = default;
};

// Drops axes of size one, and merges neighbours that are contiguous in all of `layouts`, which
// have one shape. At least `min_rank` axes remain.
void coalesce(std::span<Layout> layouts, size_t min_rank = 1);

// The offset of the `index`-th element, in row-major order, of the first `axes` axes.
inline int64_t offset_of(const Layout& layout, int64_t index, size_t axes) {
  int64_t offset = layout.offset;
  for (size_t axis = axes; axis-- > 1;) {
    offset += index % layout.shape[axis] * layout.strides[axis];
    index /= layout.shape[axis];
  }
  return axes > 0 ? offset + index * layout.strides[0] : offset;
}

// Steps `index` through `shape` in row-major order. Returns false after the last position.
inline bool advance(Ints& index, std::span<const int64_t> shape) {
  for (size_t axis = index.size(); axis-- > 0;) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

// A dense tensor seen as three axes: those before `axis`, `axis` itself, and those after it.
struct AxisSplit {
  int64_t outer, length, inner;
  AxisSplit(std::span<const int64_t> shape, size_t axis)
      : outer(count_of(shape.first(axis))),
        length(shape[axis]),
        inner(count_of(shape.subspan(axis + 1))) {}
};

}  // namespace graphkiln
