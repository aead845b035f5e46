#include "ops/support/indexing.h"

#include <algorithm>
#include <numeric>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/tensor/copy.h"
#include "ops/core/inference.h"

namespace graphkiln {

void refuse_index(int64_t index, int64_t size) {
  fail("index ", index, " is out of range for an axis of ", size);
}

Ints first_integers(int64_t count) {
  Ints integers;
  integers.reserve(count);
  cancellable_for(count, [&](int64_t i) { integers.push_back(i); });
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
    parallel_ranges(
        split.outer * count, inner * copy_work(data.dtype), [&](int64_t begin, int64_t end) {
          const T* from = elements_of<T>(data) + begin / count * split.length * inner;
          T* to = elements_of<T>(result) + begin * inner;
          for (int64_t first = begin % count; begin < end;
               first = 0, from += split.length * inner) {
            const auto part = std::span(picks).subspan(first, std::min(count - first, end - begin));
            if (inner == 1) {
              for (const int64_t pick : part) *to++ = from[pick];
            } else {
              for (const int64_t pick : part) to = cancellable_copy(from + pick * inner, inner, to);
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
  IndexedRows rows{cancellable_vector<int64_t>(indices.count()), 1};
  visit_indexed_elements(data, indices, axis,
                         [&](int64_t i, int64_t offset) { rows.numbers[i] = offset; });
  return rows;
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
  IndexedRows rows{cancellable_vector<int64_t>(count_of(leading)),
                   count_of(std::span(data).subspan(batch_axes + addressed.size()))};
  auto index = tuples.begin();
  cancellable_for(std::ssize(rows.numbers), [&](int64_t i) {
    int64_t number = batch_axes > 0 ? i / per_batch : 0;
    for (const int64_t size : addressed) number = number * size + checked_index(*index++, size);
    rows.numbers[i] = number;
  });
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
