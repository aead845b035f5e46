// Sampling at a grid of points, whose coordinates run from -1 to 1 and name the last axis first.

#include "base/simd_for.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "base/tensor/convert.h"
#include "base/tensor/copy.h"
#include "ops/core/call.h"
#include "ops/support/choice.h"
#include "ops/support/operands.h"
#include "ops/support/scratch.h"
#include "ops/vision/sampler.h"

namespace graphkiln {
namespace {

enum class Mode : uint8_t { Linear, Nearest, Cubic };

struct Sampling {
  explicit Sampling(const Attributes& attributes)
      : mode(choice<Mode>(attributes, "mode", {"linear", "nearest", "cubic"})),
        beyond(choice<Beyond>(attributes, "padding_mode", {"zeros", "border", "reflection"})),
        corners(attributes.flag("align_corners")) {
    if (corners && beyond == Beyond::MirrorAtEdges) beyond = Beyond::MirrorAtElements;
  }

  template <class T>
  T in_elements(T coordinate, int64_t size) const {
    const auto length = static_cast<T>(size);
    return corners ? (coordinate + 1) / 2 * (length - 1) : ((coordinate + 1) * length - 1) / 2;
  }

  Mode mode;
  Beyond beyond;
  bool corners;
};

void infer_grid_sample(Inference& rule) {
  rule.expect(1, Floats);
  if (Sampling(rule.attributes).mode != Mode::Nearest) rule.expect(0, Numbers);
  const Dims& x = image_shape(rule);
  const Dims& grid = rule.shape(1, x.size());
  unify(grid.back(), std::ssize(x) - 2, "the numbers of its coordinates and spatial axes");
  require(product(std::span(x).subspan(2)) != 0, "it cannot sample an empty image");
  Dims shape{unify(x[0], grid[0], "batch sizes"), x[1]};
  shape.insert(shape.end(), grid.begin() + 1, grid.end() - 1);
  rule.set_shape(std::move(shape));
}

// The offset in a plane of the element that is nearest to a point, or `kOutside`.
template <class T>
int64_t nearest(const Sampling& how, std::span<const int64_t> plane, const T* point) {
  int64_t pick = 0;
  for (size_t axis = 0; axis < plane.size(); ++axis) {
    const T at =
        std::nearbyint(bounded(how.in_elements(point[plane.size() - 1 - axis], plane[axis])));
    const int64_t index = resolved(static_cast<int64_t>(at), plane[axis], how.beyond);
    if (index == kOutside) return kOutside;
    pick = pick * plane[axis] + index;
  }
  return pick;
}

// Only copies, so it serves every type.
template <class T>
void sample_nearest(const Sampling& how, const Tensor& x, const T* grid, const Tensor& y) {
  constexpr int64_t kPoints = 1024;
  const auto plane = std::span(x.shape).subspan(2);
  const AxisSplit from(x.shape, 1);
  const int64_t points = AxisSplit(y.shape, 1).inner;
  const int64_t blocks = ceil_div(points, kPoints);
  parallel_for(from.outer * blocks, work_of({y.count(), 4}), [&](int64_t task, int) {
    const int64_t item = task / blocks;
    const int64_t first = task % blocks * kPoints;
    const int64_t count = std::min(kPoints, points - first);
    std::array<int64_t, kPoints> picks;
    for (int64_t i = 0; i < count; ++i)
      picks[i] = nearest(how, plane, grid + (item * points + first + i) * std::ssize(plane));
    dispatch_storage(x.dtype, [&]<class Element>() {
      const Element zero{};
      cancellable_for(from.length, [&](int64_t channel) {
        const int64_t c = item * from.length + channel;
        const Element* source = elements_of<Element>(x) + c * from.inner;
        Element* to = elements_of<Element>(y) + c * points + first;
        for (int64_t i = 0; i < count; ++i) to[i] = picks[i] == kOutside ? zero : source[picks[i]];
      });
    });
  });
}

// A point with a coordinate of NaN has no nearest element.
template <class T>
void mark_nans(const T* grid, const Tensor& y) {
  const Tensor nan = converted(Tensor::of(std::vector<T>{NAN}), y.dtype);
  const int64_t rank = std::ssize(y.shape) - 2;
  const AxisSplit to(y.shape, 1);
  cancellable_for(to.outer * to.inner * rank, [&](int64_t i) {
    if (!std::isnan(grid[i])) return;
    const int64_t item = i / rank / to.inner;
    const int64_t first = item * to.length * to.inner + i / rank % to.inner;
    cancellable_for(to.length, [&](int64_t c) {
      copy_elements(y.dtype, nan.data, y.at(first + c * to.inner), 1);
    });
  });
}

template <class T>
void interpolate(const Sampling& how, const Tensor& x, const T* grid, const Tensor& y) {
  const auto plane = std::span(x.shape).subspan(2);
  const AxisSplit from(x.shape, 1);
  const int64_t points = AxisSplit(y.shape, 1).inner;
  const int64_t taps = taps_per_point(plane, how.mode == Mode::Cubic);
  const int64_t most = items_at_once(256, taps);
  const int64_t blocks = ceil_div(points, most);
  parallel_for(from.outer * blocks, work_of({y.count(), taps + 4}), [&](int64_t task, int) {
    const int64_t item = task / blocks;
    const int64_t first = task % blocks * most;
    const int64_t count = std::min(most, points - first);
    Sampler<T> sampler(plane, how.beyond, how.mode == Mode::Cubic);
    for (int64_t point = first; point < first + count; ++point) {
      const T* last = grid + (item * points + point + 1) * std::ssize(plane) - 1;
      sampler.start_point();
      for (int64_t axis = 0; axis < std::ssize(plane); ++axis) {
        sampler.locate(axis, how.in_elements(last[-axis], plane[axis]));
      }
    }
    int64_t c = item * from.length;
    const auto read = [&]<int Planes>() {
      for (; c + Planes <= (item + 1) * from.length; c += Planes) {
        sampler.template read<Planes>(x.as<T>() + c * from.inner, 0, count,
                                      y.as<T>() + c * points + first, from.inner, points);
      }
    };
    read.template operator()<4>();
    read.template operator()<3>();
    read.template operator()<1>();
  });
}

void grid_sample(Call& call) {
  const Sampling how(call.attributes);
  const Tensor& x = call.in(0);
  const Tensor& y = call.out();
  const bool narrow = widened(x.dtype) == DType::Float32 && call.in(1).dtype != DType::Float64;
  const Tensor grid = converted(call.in(1), narrow ? DType::Float32 : DType::Float64);
  dispatch_floats(grid.dtype, [&]<class T>() {
    if (how.mode == Mode::Nearest) {
      sample_nearest(how, x, grid.as<T>(), y);
      if (is(y.dtype, Floats)) mark_nans(grid.as<T>(), y);
      return;
    }
    const Tensor wide = y.dtype == grid.dtype ? y : Tensor::empty(grid.dtype, y.shape);
    interpolate(how, converted(x, grid.dtype), grid.as<T>(), wide);
    if (wide.dtype != y.dtype) convert(wide, y);
  });
}

void infer_affine_grid(Inference& rule) {
  Dims shape = rule.elements(1);
  require(shape.size() == 4 || shape.size() == 5, "its size needs 4 or 5 numbers, but is ", shape);
  const int64_t rank = std::ssize(shape) - 2;
  expect_shape(rule, 0, {shape[0], rank, rank + 1});
  shape.erase(shape.begin() + 1);
  shape.emplace_back(rank);
  rule.set_shape(std::move(shape));
}

void affine_grid(Call& call) {
  const Shape& shape = call.out().shape;
  const int64_t rank = shape.back();
  const auto plane = std::span(shape).subspan(1, rank);
  const bool corners = call.attributes.flag("align_corners");
  std::vector<std::vector<double>> centres(rank);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const auto size = static_cast<double>(plane[axis]);
    cancellable_for(plane[axis], [&](int64_t index) {
      const auto i = static_cast<double>(index);
      centres[axis].push_back((corners ? 2 * i / std::max(size - 1, 1.0) : (2 * i + 1) / size) - 1);
    });
  }
  const int64_t width = plane.back();
  const auto leading = std::span(shape).first(rank);  // the batch, and all axes but the last
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    parallel_ranges(count_of(leading), width * rank, [&](int64_t begin, int64_t end) {
      Ints position = position_of(begin, leading);
      for (int64_t line = begin; line < end; ++line, advance(position, leading)) {
        // Along a line, each coordinate is a start plus a slope times the last axis's centre.
        std::array<double, 3> starts{};
        std::array<double, 3> slopes{};
        for (int64_t c = 0; c < rank; ++c) {
          const T* row = call.in(0).as<T>() + (position[0] * rank + c) * (rank + 1);
          slopes[c] = row[0];
          starts[c] = row[rank];
          for (int64_t axis = 0; axis + 1 < rank; ++axis)
            starts[c] += row[rank - 1 - axis] * centres[axis][position[axis + 1]];
        }
        T* y = call.out().as<T>() + line * width * rank;
        const auto write = [=,
                            along = centres.back().data()]<size_t... C>(std::index_sequence<C...>) {
          simd_for(width, [=](int64_t i) {
            ((y[i * sizeof...(C) + C] = static_cast<T>(starts[C] + slopes[C] * along[i])), ...);
          });
        };
        rank == 2 ? write(std::make_index_sequence<2>()) : write(std::make_index_sequence<3>());
      }
    });
  });
}

const Operators registered{
    {.name = "GridSample", .inputs = {2}, .infer = infer_grid_sample, .kernel = grid_sample},
    {.name = "AffineGrid",
     .inputs = {2},
     .types = Floats,
     .flags = Widens,
     .infer = infer_affine_grid,
     .kernel = affine_grid},
};

}  // namespace
}  // namespace graphkiln
