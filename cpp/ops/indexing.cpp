#include "ops/indexing.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/copy.h"
#include "base/thread_pool.h"
#include "ops/inference.h"

namespace graphkiln {
namespace {

// Writes one row of `take_per_axis`, in which each pick stands for `inner` elements.
class RowPicker {
 public:
  RowPicker(const Ints& picks, int64_t inner) : picks_(picks) {
    for (size_t i = 0; i < picks.size(); ++i) {
      const bool outside = picks[i] == kOutside;
      if (i == 0 || outside != (picks[i - 1] == kOutside) ||
          (!outside && picks[i] != picks[i - 1] + 1)) {
        pieces_.push_back({outside ? kOutside : picks[i] * inner, 0});
      }
      pieces_.back().count += inner;
    }
    by_element_ = inner == 1 && pieces_.size() * 8 > picks.size();
  }

  template <class T>
  void operator()(const T* from, const T fill, T* to) const {
    if (by_element_) {
      for (const int64_t pick : picks_) *to++ = pick == kOutside ? fill : from[pick];
      return;
    }
    for (const auto& [start, count] : pieces_) {
      to = start == kOutside ? std::fill_n(to, count, fill) : std::copy_n(from + start, count, to);
    }
  }

 private:
  struct Piece {
    int64_t start, count;
  };
  const Ints& picks_;
  std::vector<Piece> pieces_;
  bool by_element_;
};

// Where the row at `position` starts, or `kOutside`.
int64_t picked_offset(const std::vector<Ints>& picks, const Ints& position, const Ints& strides) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < position.size(); ++axis) {
    const int64_t pick = picks[axis][position[axis]];
    if (pick == kOutside) return kOutside;
    offset += pick * strides[axis];
  }
  return offset;
}

}  // namespace

Ints first_integers(int64_t count) {
  Ints integers(count);
  std::iota(integers.begin(), integers.end(), 0);
  return integers;
}

Ints position_of(int64_t index, std::span<const int64_t> shape) {
  Ints position(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    position[axis] = index % shape[axis];
  }
  return position;
}

int64_t reflected(int64_t index, int64_t size) {
  if (size == 1) return 0;
  const int64_t phase = wrapped(index, 2 * (size - 1));
  return std::min(phase, 2 * (size - 1) - phase);
}

void take_per_axis(const Tensor& data, const std::vector<Ints>& picks, const Tensor& fill,
                   const Tensor& result) {
  if (picks.empty()) return copy_elements(data.dtype, data.data, result.data, 1);
  const auto unchanged = [&](size_t axis) {
    return result.shape[axis] == data.shape[axis] &&
           picks[axis] == first_integers(data.shape[axis]);
  };
  size_t last = picks.size() - 1;
  while (last > 0 && unchanged(last)) --last;
  const AxisSplit split(result.shape, last);
  const int64_t width = split.length * split.inner;
  const Ints strides = dense_strides(data.shape);
  const RowPicker pick_row(picks[last], split.inner);
  dispatch_storage(data.dtype, [&]<class T>() {
    parallel_ranges(split.outer, width, [&](int64_t begin, int64_t end) {
      Ints position = position_of(begin, std::span(result.shape).first(last));
      int64_t previous = kOutside;
      for (int64_t row = begin; row < end; ++row, advance(position, std::span(result.shape))) {
        const int64_t offset = picked_offset(picks, position, strides);
        T* to = elements_of<T>(result) + row * width;
        if (offset == kOutside) {
          std::fill_n(to, width, *elements_of<T>(fill));
        } else if (offset == previous) {
          std::copy_n(to - width, width, to);
        } else {
          pick_row(elements_of<T>(data) + offset, *elements_of<T>(fill), to);
        }
        previous = offset;
      }
    });
  });
}

Ints sequence_lengths(const Tensor& lengths, int64_t steps) {
  Ints values = lengths.to_ints();
  for (const int64_t length : values) {
    require(length >= 0 && length <= steps, "a sequence length of ", length, " does not fit ",
            steps, " steps");
  }
  return values;
}

void take(const Tensor& data, AxisSplit split, const Ints& picks, const Tensor& result) {
  if (result.count() == 0) return;
  const int64_t count = std::ssize(picks);
  const int64_t inner = split.inner;
  dispatch_storage(data.dtype, [&]<class T>() {
    parallel_ranges(split.outer * count, inner, [&](int64_t begin, int64_t end) {
      const T* from = elements_of<T>(data) + begin / count * split.length * inner;
      T* to = elements_of<T>(result) + begin * inner;
      for (int64_t first = begin % count; begin < end; first = 0, from += split.length * inner) {
        const auto part = std::span(picks).subspan(first, std::min(count - first, end - begin));
        if (inner == 1) {
          for (const int64_t pick : part) *to++ = from[pick];
        } else {
          for (const int64_t pick : part) to = std::copy_n(from + pick * inner, inner, to);
        }
        begin += std::ssize(part);
      }
    });
  });
}

void take_rows(const Tensor& data, const IndexedRows& rows, const Tensor& result) {
  const Shape matrix{data.count() / rows.length, rows.length};
  take(data, {matrix, 0}, rows.numbers, result);
}

IndexedRows element_rows(const Shape& data, const Tensor& indices, size_t axis) {
  Ints numbers = indices.to_ints();
  if (numbers.empty()) return {{}, 1};
  Layout others{indices.shape, dense_strides(data)};
  const int64_t stride = std::exchange(others.strides[axis], 0);
  const int64_t size = data[axis];
  const int64_t width = others.shape.back();
  const int64_t step = others.strides.back();
  parallel_ranges(std::ssize(numbers) / width, width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t start = offset_of(others, row, others.rank() - 1);
      int64_t* number = &numbers[row * width];
      for (int64_t i = 0; i < width; ++i) {
        number[i] = start + i * step + checked_index(number[i], size) * stride;
      }
    }
  });
  return {std::move(numbers), 1};
}

void check_element_indices(Inference& rule) {
  rule.expect(1, Integers);
  const Dims& data = rule.shape(0);
  const Dims& indices = rule.shape(1, data.size());
  const size_t axis = rule.axis(0);
  for (size_t a = 0; a < data.size(); ++a) {
    if (a == axis || !data[a].is_constant() || !indices[a].is_constant()) continue;
    require(indices[a].value() <= data[a].value(), "indices of shape ", indices,
            " do not fit data of shape ", data);
  }
}

IndexedRows tuple_rows(const Shape& data, const Tensor& indices, size_t batch_axes) {
  const Ints tuples = indices.to_ints();
  const auto addressed = std::span(data).subspan(batch_axes, indices.shape.back());
  const auto leading = std::span(indices.shape).first(indices.rank() - 1);
  const int64_t per_batch = count_of(leading.subspan(batch_axes));
  IndexedRows rows{Ints(count_of(leading)),
                   count_of(std::span(data).subspan(batch_axes + addressed.size()))};
  auto index = tuples.begin();
  for (int64_t i = 0; i < std::ssize(rows.numbers); ++i) {
    int64_t number = batch_axes > 0 ? i / per_batch : 0;
    for (const int64_t size : addressed) number = number * size + checked_index(*index++, size);
    rows.numbers[i] = number;
  }
  return rows;
}

Dims tuple_rows_shape(Inference& rule, int64_t batch_axes) {
  rule.expect(1, Integers);
  const Dims& data = rule.shape(0);
  Dims shape = rule.shape(1);
  require(batch_axes >= 0 && batch_axes < std::min(std::ssize(data), std::ssize(shape)),
          "data of shape ", data, " and indices of shape ", shape, " need more than ", batch_axes,
          " axes");
  if (!shape.back().is_constant()) Inference::postpone();
  const int64_t depth = shape.back().value();
  require(depth <= std::ssize(data) - batch_axes, "tuples of ", depth,
          " indices do not fit data of shape ", data);
  shape.pop_back();
  for (int64_t a = 0; a < batch_axes; ++a) shape[a] = unify(shape[a], data[a], "batch sizes");
  shape.insert(shape.end(), data.begin() + batch_axes + depth, data.end());
  return shape;
}

}  // namespace graphkiln
