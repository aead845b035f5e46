#include "ops/support/axis_indices.h"

#include <algorithm>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/tensor/copy.h"
#include "ops/support/indexing.h"

namespace graphkiln {
namespace {

// Writes one row of `take_per_axis`, in which each of `length` picks stands for `inner` elements.
class RowPicker {
 public:
  RowPicker(const AxisIndices& picks, int64_t length, int64_t inner)
      : picks_(picks), inner_(inner) {
    if (inner > 1 || std::ssize(picks.pieces()) * 4 <= length) return;
    indices_ = picks.indices();
    doubles_ = length % 2 == 0;
    for (int64_t i = 0; i < length; ++i) doubles_ = doubles_ && indices_[i] == i / 2;
  }

  // Doubling a row again is faster than reading back what was just written.
  bool doubles() const { return doubles_; }

  template <class T>
  void operator()(const T* from, const T& fill, T* to) const {
    if (doubles_) return write_twice(from, std::ssize(indices_) / 2, to);
    cancellable_for(std::ssize(indices_),
                    [&](int64_t i) { to[i] = indices_[i] == kOutside ? fill : from[indices_[i]]; });
    if (!indices_.empty()) return;
    for (const auto& [start, count] : picks_.pieces()) {
      const int64_t elements = count * inner_;
      if (elements == 1) {
        *to++ = start == kOutside ? fill : from[start];
      } else {
        to = start == kOutside ? cancellable_fill(to, elements, fill)
                               : cancellable_copy(from + start * inner_, elements, to);
      }
    }
  }

 private:
  // The commonest upsampling. Blocks of a fixed size become shuffles.
  template <class T>
  static void write_twice(const T* __restrict from, int64_t count, T* __restrict to) {
    constexpr int64_t kBlock = std::max<int64_t>(16 / sizeof(T), 1);
    for (; count >= kBlock; count -= kBlock, from += kBlock, to += 2 * kBlock) {
      for (int64_t i = 0; i < kBlock; ++i) to[2 * i] = to[2 * i + 1] = from[i];
    }
    for (int64_t i = 0; i < count; ++i) to[2 * i] = to[2 * i + 1] = from[i];
  }

  const AxisIndices& picks_;
  int64_t inner_;
  Ints indices_;  // only if the pieces are too short to be worth copying whole
  bool doubles_ = false;
};

// Where the row at `position` starts, or `kOutside`.
int64_t picked_offset(const std::vector<Ints>& indices, const Ints& position, const Ints& strides) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < position.size(); ++axis) {
    const int64_t index = indices[axis][position[axis]];
    if (index == kOutside) return kOutside;
    offset += index * strides[axis];
  }
  return offset;
}

}  // namespace

AxisIndices AxisIndices::all(int64_t size) {
  AxisIndices picks;
  picks.append(0, size);
  return picks;
}

void AxisIndices::append(int64_t start, int64_t count) {
  if (count <= 0) return;
  const auto next = [](Piece p) { return p.start == kOutside ? kOutside : p.start + p.count; };
  if (pieces_.empty() || start != next(pieces_.back())) pieces_.push_back({start, 0});
  pieces_.back().count += count;
}

bool AxisIndices::is_all(int64_t size) const {
  return pieces_.size() == 1 && pieces_[0].start == 0 && pieces_[0].count == size;
}

Ints AxisIndices::indices() const {
  Ints indices;
  cancellable_for(std::ssize(pieces_), [&](int64_t number) {
    const Piece piece = pieces_[number];
    cancellable_for(piece.count, [&](int64_t i) {
      indices.push_back(piece.start == kOutside ? kOutside : piece.start + i);
    });
  });
  return indices;
}

void take_per_axis(const Tensor& data, const std::vector<AxisIndices>& picks, const Tensor& fill,
                   const Tensor& result) {
  if (picks.empty()) return copy_elements(data.dtype, data.data, result.data, 1);
  size_t last = picks.size() - 1;
  while (last > 0 && picks[last].is_all(data.shape[last])) --last;
  const AxisSplit split(result.shape, last);
  const int64_t width = split.length * split.inner;
  const auto rows = std::span(result.shape).first(last);
  const Ints strides = dense_strides(data.shape);
  const RowPicker pick_row(picks[last], split.length, split.inner);
  std::vector<Ints> indices(last);
  for (size_t axis = 0; axis < last; ++axis) indices[axis] = picks[axis].indices();
  dispatch_storage(data.dtype, [&]<class T>() {
    parallel_ranges(split.outer, width * copy_work(data.dtype), [&](int64_t begin, int64_t end) {
      const T filler = *elements_of<T>(fill);
      Ints position = position_of(begin, rows);
      int64_t previous = kOutside;
      for (int64_t row = begin; row < end; ++row, advance(position, rows)) {
        const int64_t offset = picked_offset(indices, position, strides);
        T* to = elements_of<T>(result) + row * width;
        if (offset == kOutside) {
          cancellable_fill(to, width, filler);
        } else if (offset == previous && !pick_row.doubles()) {
          cancellable_copy(to - width, width, to);
        } else {
          pick_row(elements_of<T>(data) + offset, filler, to);
        }
        previous = offset;
      }
    });
  });
}

}  // namespace graphkiln
