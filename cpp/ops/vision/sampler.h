#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "ops/support/axis_indices.h"
#include "ops/support/indexing.h"

namespace graphkiln {

// The weight of an element at `distance` from a point, for linear and for Keys' cubic
// interpolation.
template <class T>
T linear_weight(T distance) {
  return std::max<T>(1 - std::abs(distance), 0);
}

template <class T>
T cubic_weight(T distance, T a) {
  const T x = std::abs(distance);
  if (x <= 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? a * (((x - 5) * x + 8) * x - 4) : 0;
}

// A coordinate that is safe to turn into an integer. NaN counts as far outside.
template <class T>
T bounded(T coordinate) {
  constexpr T kFar = 0x1p52;
  return coordinate > -kFar ? std::min(coordinate, kFar) : -kFar;
}

// What lies beyond the ends of an axis. Mirrors stand on its outer edges, or on its end elements.
enum class Beyond : uint8_t { Zeros, Border, MirrorAtEdges, MirrorAtElements };

// The element that stands for `index`, or `kOutside`.
inline int64_t resolved(int64_t index, int64_t size, Beyond beyond) {
  if (index >= 0 && index < size) return index;
  switch (beyond) {
    case Beyond::Border: return index < 0 ? 0 : size - 1;
    case Beyond::MirrorAtEdges:
      return std::min(wrapped(index, 2 * size), wrapped(-1 - index, 2 * size));
    case Beyond::MirrorAtElements: return reflected(index, size);
    default: return kOutside;
  }
}

// The most elements that a `Sampler` reads for one point.
inline int64_t taps_per_point(std::span<const int64_t> shape, bool cubic = false) {
  int64_t taps = 1;
  for (const int64_t size : shape) taps *= std::min<int64_t>(size, cubic ? 4 : 2);
  return taps;
}

// Interpolates planes of any rank at a list of points, whose weights are found once for all planes.
template <class T>
class Sampler {
 public:
  explicit Sampler(std::span<const int64_t> shape, Beyond beyond = Beyond::Zeros,
                   bool cubic = false)
      : shape_(shape), beyond_(beyond), cubic_(cubic) {}

  // Adds a point, which then needs `locate` for each axis in order.
  void start_point(T weight = 1) {
    points_.push_back({used_, used_ + 1, std::isnan(weight) ? weight : 0});
    use(used_ + 1);
    taps_[used_ - 1] = {0, weight};
  }

  void locate(size_t axis, T coordinate) {
    if (std::isnan(coordinate)) points_.back().seed = coordinate;
    const int64_t size = shape_[axis];
    const T x = bounded(coordinate);
    auto floor = static_cast<int64_t>(x);
    floor -= static_cast<T>(floor) > x ? 1 : 0;
    const T fraction = x - static_cast<T>(floor);
    if (!cubic_ && floor >= 0 && floor + 1 < size) {
      const std::array<Tap, 2> both{{{floor, 1 - fraction}, {floor + 1, 1 - (1 - fraction)}}};
      return branch(both, size);
    }
    std::array<Tap, 4> along{};
    int count = 0;
    for (int step = cubic_ ? -1 : 0; step <= (cubic_ ? 2 : 1); ++step) {
      const int64_t index = resolved(floor + step, size, beyond_);
      if (index == kOutside) continue;
      // Merging repeats keeps a point's taps fewer than a plane's elements, whatever the rank.
      Tap* tap = std::ranges::find(along.data(), along.data() + count, index, &Tap::offset);
      if (tap == along.data() + count) along[count++].offset = index;
      const T distance = static_cast<T>(step) - fraction;
      tap->weight += cubic_ ? cubic_weight<T>(distance, -0.75) : linear_weight(distance);
    }
    branch(std::span(along).first(count), size);
  }

  // Writes the values of `count` points, from `first` on. It does so for `Planes` planes that lie
  // `plane_step` apart, whose values go `value_step` apart.
  template <int Planes = 1>
  void read(const T* plane, int64_t first, int64_t count, T* values, int64_t plane_step = 0,
            int64_t value_step = 0) const {
    for (const Point& point : std::span(points_).subspan(first, count)) {
      std::array<T, Planes> sums;
      sums.fill(point.seed);
      for (int64_t i = point.begin; i < point.end; ++i) {
#pragma GCC unroll 8
        for (int p = 0; p < Planes; ++p)
          sums[p] += taps_[i].weight * plane[p * plane_step + taps_[i].offset];
      }
#pragma GCC unroll 8
      for (int p = 0; p < Planes; ++p) values[p * value_step] = sums[p];
      ++values;
    }
  }

 private:
  struct Tap {
    int64_t offset;
    T weight;
  };

  struct Point {
    int64_t begin, end;  // of its taps
    T seed;              // of its sum: NaN for a point that has one, though it may have no taps
  };

  void use(int64_t taps) {
    used_ = taps;
    if (taps > std::ssize(taps_)) taps_.resize(taps + 256);
  }

  // Replaces each tap of the last point by its products with those along the next axis.
  [[gnu::always_inline]] void branch(std::span<const Tap> along, int64_t size) {
    Point& point = points_.back();
    const int64_t before = point.end - point.begin;
    point.end = point.begin + before * std::ssize(along);
    use(point.end);
    Tap* taps = taps_.data() + point.begin;
    for (int64_t i = before; i-- > 0;) {
      const Tap outer = taps[i];
      Tap* to = taps + i * std::ssize(along);
      for (const Tap& inner : along)
        *to++ = {outer.offset * size + inner.offset, outer.weight * inner.weight};
    }
  }

  std::span<const int64_t> shape_;
  Beyond beyond_;
  bool cubic_;
  std::vector<Tap> taps_;
  int64_t used_ = 0;
  std::vector<Point> points_;
};

}  // namespace graphkiln
