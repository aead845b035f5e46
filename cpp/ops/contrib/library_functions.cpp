// Functions of SciPy, PyTorch, TensorFlow, Whisper and fairseq that the standard lacks, and that
// converters therefore write in ONNX Runtime's domain.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/simd_for.h"
#include "base/system/budget_allocator.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "base/tensor/convert.h"
#include "ops/core/call.h"
#include "ops/support/builder_helpers.h"
#include "ops/support/choice.h"
#include "ops/support/operands.h"

namespace graphkiln {
namespace {

using namespace helpers;

// |x|² - 2 x·y + |y|², so that a matrix product does the work.
void expand_distances(Builder& b) {
  const std::string_view metric = b.attributes.text("metric", "sqeuclidean");
  if (metric != "sqeuclidean" && metric != "euclidean")
    unsupported("its metric ", quote(metric), " is not supported: use euclidean or sqeuclidean");
  expect_rank(b.in(0), 2, "input A");
  expect_rank(b.in(1), 2, "input B");
  const auto squares = [&](Value* x, int64_t axis) {
    return b.op("ReduceSumSquare", {x, b.ints({axis})});
  };
  Value* columns = transpose(b, b.in(1), {1, 0});
  Value* y = times(b, b.op("MatMul", {b.in(0), columns}), -2);
  y = b.op("Relu", {plus(b, plus(b, y, squares(b.in(0), 1)), squares(columns, 0))});
  b.replace(metric == "euclidean" ? b.op("Sqrt", {y}) : y);
}

void expand_unfold(Builder& b) {
  Value* x = b.in(0);
  const size_t rank = rank_of(x);
  const auto axis = static_cast<int64_t>(normalize_axis(b.attributes.integer("dim", -1), rank));
  const int64_t size = count_attribute(b, "size");
  const int64_t step = b.attributes.has("step") ? count_attribute(b, "step") : 1;
  // There is always a first window, so Gather refuses an axis that is too short for it.
  Value* room = compute(b, "Max", compute(b, "Sub", length(b, x, axis), size), 0);
  Value* count = compute(b, "Add", compute(b, "Div", room, step), 1);
  Value* starts = unsqueeze(b, compute(b, "Mul", count_up(b, count), step), {1});
  Value* windows = b.op("Gather", {x, plus(b, starts, count_up(b, size))}, {{"axis", axis}});
  Ints order(rank + 1);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + axis + 1, order.begin() + axis + 2, order.end());
  b.replace(transpose(b, windows, order));
}

void infer_inverse(Inference& rule) {
  infer_same_shape(rule);
  const Dims& shape = rule.shape(0);
  require(shape.size() >= 2 && !differ(shape.back(), shape[shape.size() - 2]),
          "it needs square matrices, but got shape ", shape);
}

// Gauss-Jordan elimination in place, with partial pivoting. A zero pivot leaves infinities or NaNs.
void invert(double* matrix, int64_t n) {
  Ints pivots(n);
  for (int64_t k = 0; k < n; ++k) {
    check_cancelled_before(n * n);
    int64_t& pivot = pivots[k] = k;
    for (int64_t i = k + 1; i < n; ++i) {
      if (std::abs(matrix[i * n + k]) > std::abs(matrix[pivot * n + k])) pivot = i;
    }
    double* top = matrix + k * n;
    if (pivot != k) std::swap_ranges(top, top + n, matrix + pivot * n);
    const double divisor = std::exchange(top[k], 1);
    for (int64_t j = 0; j < n; ++j) top[j] /= divisor;
    for (double* row = matrix; row < matrix + n * n; row += n) {
      if (row == top) continue;
      const double factor = std::exchange(row[k], 0);
      simd_for(n, [=](int64_t j) { row[j] -= factor * top[j]; });
    }
  }
  for (double* row = matrix; row < matrix + n * n; row += n) {
    for (int64_t k = n; k-- > 0;) std::swap(row[k], row[pivots[k]]);
  }
}

void inverse(Call& call) {
  const int64_t n = call.in(0).shape.back();
  const Tensor matrices = Tensor::empty(DType::Float64, call.in(0).shape);
  convert(call.in(0), matrices);
  parallel_for(matrices.count() / (n * n), work_of({matrices.count(), n}),
               [&](int64_t i, int) { invert(matrices.as<double>() + i * n * n, n); });
  convert(matrices, call.out());
}

bool takes_nearest(const Attributes& attributes) {
  return choice<int>(attributes, "mode", {"bilinear", "nearest"}) == 1;
}

void infer_crop_and_resize(Inference& rule) {
  takes_nearest(rule.attributes);
  rule.expect_same_types(0, 1);
  rule.expect(2, Integers);
  rule.set_shape(unknown_dims(4));
  const Dim boxes = rule.shape(2, 1)[0];
  expect_shape(rule, 1, {boxes, 4});
  const Dim channels = rule.shape(0, 4)[1];
  const Dims size = rule.elements(3);
  require(size.size() == 2 && size[0] != 0 && size[1] != 0,
          "its crop_size needs two positive numbers, but is ", size);
  rule.set_shape({boxes, channels, size[0], size[1]});
}

// Where a point of a crop lies between two elements of an axis.
template <class T>
struct Tap {
  // The `index`-th of `count` points from `first` to `last`, which are fractions of the axis.
  Tap(T first, T last, int64_t index, int64_t count, int64_t size, bool nearest) {
    const auto span = static_cast<T>(size - 1);
    const T step = (last - first) * span / static_cast<T>(std::max<int64_t>(count - 1, 1));
    const T at = count == 1           ? (first + last) / 2 * span
                 : index == count - 1 ? last * span
                 : index == 0         ? first * span
                                      : first * span + static_cast<T>(index) * step;
    inside = at >= 0 && at <= span && size > 0;
    if (!inside) return;
    low = std::min(static_cast<int64_t>(nearest ? std::round(at) : at), size - 1);
    high = nearest ? low : std::min(static_cast<int64_t>(std::ceil(at)), size - 1);
    fraction = at - static_cast<T>(low);
  }

  T between(T a, T b) const { return low == high ? a : a + (b - a) * fraction; }

  bool inside;
  int64_t low = 0, high = 0;
  T fraction = 0;
};

template <class T>
void crop_box(const Call& call, int64_t box, int64_t image) {
  const Shape& from = call.in(0).shape;
  const Shape& to = call.out().shape;
  const T* corners = call.in(1).as<T>() + 4 * box;
  const bool nearest = takes_nearest(call.attributes);
  const T beyond = call.attributes.real("extrapolation_value", 0);
  BudgetedVector<Tap<T>> columns;
  cancellable_for(to[3], [&](int64_t j) {
    columns.emplace_back(corners[1], corners[3], j, to[3], from[3], nearest);
  });
  T* y = call.out().as<T>() + box * to[1] * to[2] * to[3];
  cancellable_for(to[1] * to[2], [&](int64_t line) {
    check_cancelled_before(to[3]);
    const T* plane = call.in(0).as<T>() + (image * to[1] + line / to[2]) * from[2] * from[3];
    const Tap<T> row(corners[0], corners[2], line % to[2], to[2], from[2], nearest);
    for (const Tap<T>& column : columns) {
      const auto along = [&](int64_t i) {
        return column.between(plane[i * from[3] + column.low], plane[i * from[3] + column.high]);
      };
      *y++ = row.inside && column.inside ? row.between(along(row.low), along(row.high)) : beyond;
    }
  });
}

void crop_and_resize(Call& call) {
  const Ints images = call.in(2).to_ints();
  const int64_t batch = call.in(0).shape[0];
  parallel_for(std::ssize(images), work_of({call.out().count(), 8}), [&](int64_t box, int) {
    require(images[box] >= 0 && images[box] < batch, "batch index ", images[box],
            " is out of range for ", batch, " images");
    dispatch_floats(call.in(0).dtype, [&]<class T>() { crop_box<T>(call, box, images[box]); });
  });
}

void infer_time_warping(Inference& rule) {
  rule.set_type(0, DType::Int32);
  rule.set_shape({2, Dim::unknown()});
  const Dims& shape = rule.shape(0);
  require(shape.size() == 2 || (shape.size() == 3 && !differ(shape[0], 1)), "its input has shape ",
          shape, ", but must be one matrix");
}

// Sums in float32 and settles ties as Whisper does, since either may change the path.
void time_warping(Call& call) {
  enum Move : uint8_t { Diagonal, Down, Across };
  const Tensor costs = converted(call.in(0), DType::Float32);
  const int64_t columns = costs.shape.back();
  const int64_t rows = columns > 0 ? costs.count() / columns : 0;
  BudgetedVector<Move> moves(costs.count());
  BudgetedVector<float> totals(rows > 0 ? columns : 0, INFINITY);
  cancellable_for(rows, [&, cost = costs.as<float>()](int64_t i) {
    check_cancelled_before(columns);
    float corner = i == 0 ? 0 : INFINITY;
    float left = INFINITY;
    cancellable_for(columns, [&](int64_t j) {
      const float above = totals[j];
      const Move move = corner < above && corner < left  ? Diagonal
                        : above < corner && above < left ? Down
                                                         : Across;
      moves[i * columns + j] = move;
      left = (move == Diagonal ? corner : move == Down ? above : left) + cost[i * columns + j];
      corner = std::exchange(totals[j], left);
    });
  });
  BudgetedVector<int64_t> path;
  for (int64_t i = rows - 1, j = columns - 1; i >= 0 && j >= 0;) {
    path.push_back(i * columns + j);
    if (moves[path.back()] != Across) --i;
    if (moves[path.back()] != Down) --j;
  }
  const int64_t length = std::ssize(path);
  cancellable_for(length, [&, y = call.allocate(0, {2, length}).as<int32_t>()](int64_t t) {
    y[t] = static_cast<int32_t>(path[length - 1 - t] / columns);
    y[length + t] = static_cast<int32_t>(path[length - 1 - t] % columns);
  });
}

void infer_repeat_block(Inference& rule) {
  rule.expect(1, Floats);
  rule.set_type(0, rule.dtype(1));
  require(rule.attributes.get<int64_t>("ngram_size") > 0, "its ngram_size must be positive");
  const Dims& scores = rule.shape(1, 2);
  rule.set_shape({unify(rule.shape(0, 2)[0], scores[0], "batch sizes"), scores[1]});
}

void repeat_block(Call& call) {
  const int64_t prefix = call.attributes.get<int64_t>("ngram_size") - 1;
  const Ints ids = call.in(0).to_ints();
  const int64_t length = call.in(0).shape[1];
  const int64_t words = call.out().shape[1];
  convert(call.in(1), call.out());
  dispatch_floats(call.out().dtype, [&]<class T>() {
    cancellable_for(std::ssize(ids), [&, scores = call.out().as<T>()](int64_t i) {
      if (i % length < prefix) return;
      check_cancelled_before(prefix);
      const int64_t row = i / length;
      const int64_t* id = &ids[i];
      if (!std::equal(id - prefix, id, ids.data() + (row + 1) * length - prefix)) return;
      require(*id >= 0 && *id < words, "token ", *id, " is out of range for ", words, " scores");
      scores[row * words + *id] = -INFINITY;
    });
  });
}

const Operators registered{
    {.name = "com.microsoft.CDist", .inputs = {2}, .types = Floats, .expand = expand_distances},
    {.name = "com.microsoft.UnfoldTensor", .expand = expand_unfold},
    {.name = "com.microsoft.Inverse", .types = Floats, .infer = infer_inverse, .kernel = inverse},
    {.name = "com.microsoft.CropAndResize",
     .inputs = {4},
     .types = Floats,
     .flags = Widens,
     .infer = infer_crop_and_resize,
     .kernel = crop_and_resize},
    {.name = "com.microsoft.DynamicTimeWarping",
     .types = Floats,
     .infer = infer_time_warping,
     .kernel = time_warping},
    {.name = "com.microsoft.NGramRepeatBlock",
     .inputs = {2},
     .types = Integers,
     .flags = Widens,
     .infer = infer_repeat_block,
     .kernel = repeat_block},
};

}  // namespace
}  // namespace graphkiln
