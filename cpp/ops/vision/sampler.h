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
    starts_.push_back(std::ssize(taps_));
    seeds_.push_back(std::isnan(weight) ? weight : 0);
    taps_.push_back({0, weight});
  }

  void locate(size_t axis, T coordinate) {
    if (std::isnan(coordinate)) seeds_.back() = coordinate;
    const int64_t size = shape_[axis];
    const T floor = std::floor(bounded(coordinate));
    const T fraction = bounded(coordinate) - floor;
    std::array<Tap, 4> along{};
    int count = 0;
    for (int step = cubic_ ? -1 : 0; step <= (cubic_ ? 2 : 1); ++step) {
      const int64_t index = resolved(static_cast<int64_t>(floor) + step, size, beyond_);
      if (index == kOutside) continue;
      // Merging repeats keeps a point's taps fewer than a plane's elements, whatever the rank.
      Tap* tap = std::ranges::find(along.data(), along.data() + count, index, &Tap::offset);
      if (tap == along.data() + count) along[count++].offset = index;
      const T distance = static_cast<T>(step) - fraction;
      tap->weight += cubic_ ? cubic_weight<T>(distance, -0.75) : linear_weight(distance);
    }
    so_far_.assign(taps_.begin() + starts_.back(), taps_.end());
    taps_.resize(starts_.back());
    for (const Tap& outer : so_far_) {
      for (const Tap& inner : std::span(along).first(count)) {
        taps_.push_back({outer.offset * size + inner.offset, outer.weight * inner.weight});
      }
    }
  }

  // Writes the values of `count` points, from `first` on.
  void read(const T* plane, int64_t first, int64_t count, T* values) const {
    for (int64_t point = first; point < first + count; ++point) {
      const int64_t end = point + 1 < std::ssize(starts_) ? starts_[point + 1] : std::ssize(taps_);
      T sum = seeds_[point];
      for (int64_t i = starts_[point]; i < end; ++i)
        sum += taps_[i].weight * plane[taps_[i].offset];
      *values++ = sum;
    }
  }

 private:
  struct Tap {
    int64_t offset;
    T weight;
  };

  std::span<const int64_t> shape_;
  Beyond beyond_;
  bool cubic_;
  std::vector<Tap> taps_, so_far_;
  Ints starts_;
  std::vector<T> seeds_;  // of the sums: NaN for a point that has one, though it may have no taps
};

}  // namespace graphkiln
