// Operators on the boxes of object detectors.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "ops/core/call.h"
#include "ops/support/choice.h"
#include "ops/support/operands.h"
#include "ops/support/scalar_math.h"
#include "ops/support/scratch.h"
#include "ops/tensor/sorting.h"
#include "ops/vision/sampler.h"

namespace graphkiln {
namespace {

int64_t checked_item(int64_t item, const Shape& images) {
  require(item >= 0 && item < images[0], "batch index ", item, " is out of range for ", images[0],
          " images");
  return item;
}

// Each region is a row of `width` numbers.
void infer_pooled_regions(Inference& rule, int64_t width, const Ints& bins) {
  rule.set_shape(unknown_dims(4));
  rule.expect_same_types(0, 1);
  require(bins.size() == 2 && bins[0] > 0 && bins[1] > 0, "it cannot pool to shape ", bins);
  const Dims& x = rule.shape(0, 4);
  require(x[2] * x[3] != 0, "it cannot pool an empty image");
  const Dim regions = rule.shape(1, 2)[0];
  expect_shape(rule, 1, {regions, width});
  rule.set_shape({regions, x[1], bins[0], bins[1]});
}

// Sets each bin of a region to `pool(plane, rows[i], columns[j])`.
template <class T>
void pool_bins(Call& call, int64_t region, int64_t item, const auto& rows, const auto& columns,
               auto pool) {
  const AxisSplit images(call.in(0).shape, 1);
  const T* plane =
      call.in(0).as<T>() + checked_item(item, call.in(0).shape) * images.length * images.inner;
  T* y = call.out().as<T>() + region * images.length * rows.size() * columns.size();
  for (int64_t c = 0; c < images.length; ++c, plane += images.inner) {
    for (const auto& row : rows) {
      check_cancelled_before(std::ssize(rows) * std::ssize(columns));
      for (const auto& column : columns) *y++ = pool(plane, row, column);
    }
  }
}

struct Alignment {
  explicit Alignment(const Attributes& a)
      : maximum(choice<bool>(a, "mode", {"avg", "max"})),
        half_pixel(!choice<bool>(a, "coordinate_transformation_mode",
                                 {"half_pixel", "output_half_pixel"})),
        scale(a.real("spatial_scale", 1)),
        samples(a.integer("sampling_ratio", 0)) {
    require(samples <= 1024, "its sampling_ratio ", samples, " is out of range");
  }

  bool maximum, half_pixel;
  float scale;
  int64_t samples;
};

// One bin's samples along one axis. Bilinear weights are products of these.
template <class T>
struct Samples {
  std::vector<std::pair<int64_t, T>> taps;  // offset and weight
  T count;
};

template <class T>
std::vector<Samples<T>> aligned_bins(const Alignment& how, T from, T to, int64_t count,
                                     int64_t size, int64_t stride) {
  const T shift = how.half_pixel ? 0.5 : 0;
  const T start = from * how.scale - shift;
  const T length = to * how.scale - shift - start;
  const T extent = (how.half_pixel ? length : std::max<T>(length, 1)) / static_cast<T>(count);
  const T samples =
      how.samples > 0 ? static_cast<T>(how.samples) : std::max<T>(std::ceil(extent), 0);
  require(std::isfinite(length) && samples < 0x1p20, "a region from ", from, " to ", to,
          " is out of range");
  std::vector<Samples<T>> bins(count, {{}, samples});
  for (int64_t bin = 0; bin < count; ++bin) {
    check_cancelled_before(static_cast<int64_t>(samples));
    auto& taps = bins[bin].taps;
    bool outside = false;
    for (int64_t i = 0; i < static_cast<int64_t>(samples); ++i) {
      const T at =
          start + static_cast<T>(bin) * extent + (static_cast<T>(i) + T{0.5}) * extent / samples;
      if (!(at >= -1 && at <= static_cast<T>(size))) {
        outside = true;
        continue;
      }
      const int64_t low = std::min(static_cast<int64_t>(std::max<T>(at, 0)), size - 1);
      const T fraction = low + 1 < size ? std::max<T>(at, 0) - static_cast<T>(low) : 0;
      taps.emplace_back(low * stride, 1 - fraction);
      taps.emplace_back(std::min(low + 1, size - 1) * stride, fraction);
    }
    // Samples outside the image are zeros, which a maximum must see.
    if (outside && how.maximum) taps.emplace_back(0, 0);
  }
  return bins;
}

// As the standard has it, the maximum is over each sample's four weighted terms.
template <class T>
T pool_samples(const T* plane, const Samples<T>& rows, const Samples<T>& columns, bool maximum) {
  if (rows.taps.empty() || columns.taps.empty()) return 0;
  check_cancelled_before(std::ssize(rows.taps) * std::ssize(columns.taps));
  if (!maximum) {
    T total = 0;
    for (const auto& [row, row_weight] : rows.taps) {
      T sum = 0;
      for (const auto& [column, weight] : columns.taps) sum += weight * plane[row + column];
      total += row_weight * sum;
    }
    return total / (rows.count * columns.count);
  }
  T top = kLowest<T>;
  for (const auto& [row, row_weight] : rows.taps) {
    for (const auto& [column, column_weight] : columns.taps) {
      const T term = row_weight * column_weight * plane[row + column];
      // An infinite element of no weight gives a NaN term, which a maximum passes over.
      top = std::isnan(plane[row + column]) ? term : std::max(top, term);
    }
  }
  return top;
}

void infer_roi_align(Inference& rule) {
  [[maybe_unused]] const Alignment checked(rule.attributes);
  rule.expect(2, Integers);
  infer_pooled_regions(
      rule, 4,
      {rule.attributes.integer("output_height", 1), rule.attributes.integer("output_width", 1)});
  expect_shape(rule, 2, {rule.shape(1)[0]});
}

// A bound on the samples of any region, along an axis of `bins` bins.
int64_t most_samples(const Alignment& how, const Tensor& boxes, int64_t bins) {
  if (how.samples > 0) return bins * how.samples;
  double reach = 0;
  for (const double corner : boxes.to_doubles())
    reach = std::max(reach, std::abs(corner * how.scale));
  return bins + 2 * static_cast<int64_t>(bounded(reach));
}

void roi_align(Call& call) {
  const Alignment how(call.attributes);
  const Shape& x = call.in(0).shape;
  const Shape& y = call.out().shape;
  const Ints items = call.in(2).to_ints();
  if (how.samples > 0) expect_scratch({y[2] + y[3], how.samples, 32});
  const int64_t work = work_of(
      {y[0], y[1], 4, most_samples(how, call.in(1), y[2]), most_samples(how, call.in(1), y[3])});
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    parallel_for(y[0], work, [&](int64_t region, int) {
      const T* box = call.in(1).as<T>() + region * 4;
      pool_bins<T>(call, region, items[region], aligned_bins(how, box[1], box[3], y[2], x[2], x[3]),
                   aligned_bins(how, box[0], box[2], y[3], x[3], 1),
                   [&](const T* plane, const auto& rows, const auto& columns) {
                     return pool_samples(plane, rows, columns, how.maximum);
                   });
    });
  });
}

struct Interval {
  int64_t begin, end;
};

std::vector<Interval> rounded_bins(float from, float to, int64_t count, int64_t size) {
  require(!std::isunordered(from, to), "a region from ", from, " to ", to, " is out of range");
  const float start = std::round(from);
  const float extent = std::max(std::round(to) - start + 1, 1.0F) / static_cast<float>(count);
  const auto clamped = [&](float offset) {
    return std::clamp<int64_t>(static_cast<int64_t>(bounded(start + offset)), 0, size);
  };
  std::vector<Interval> bins(count);
  for (int64_t i = 0; i < count; ++i) {
    bins[i] = {clamped(std::floor(static_cast<float>(i) * extent)),
               clamped(std::ceil(static_cast<float>(i + 1) * extent))};
  }
  return bins;
}

void max_roi_pool(Call& call) {
  const Shape& x = call.in(0).shape;
  const Shape& y = call.out().shape;
  const float scale = call.attributes.real("spatial_scale", 1);
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    const auto largest = [&](const T* plane, Interval rows, Interval columns) {
      if (rows.end <= rows.begin || columns.end <= columns.begin) return T{};
      T most = -std::numeric_limits<T>::infinity();
      for (const T* row = plane + rows.begin * x[3]; row < plane + rows.end * x[3]; row += x[3]) {
        check_cancelled_before(columns.end - columns.begin);
        most = std::accumulate(row + columns.begin, row + columns.end, most, larger);
      }
      return most;
    };
    parallel_for(y[0], work_of({y[0], y[1], x[2] + y[2], x[3] + y[3]}), [&](int64_t region, int) {
      const T* box = call.in(1).as<T>() + region * 5;
      const auto corner = [&](int i) { return static_cast<float>(box[i]) * scale; };
      pool_bins<T>(call, region, static_cast<int64_t>(bounded(box[0])),
                   rounded_bins(corner(2), corner(4), y[2], x[2]),
                   rounded_bins(corner(1), corner(3), y[3], x[3]), largest);
    });
  });
}

struct Box {
  Box(const float* numbers, bool centred) {
    for (const int axis : {0, 1}) {
      const float a = numbers[axis];
      const float b = numbers[axis + 2];
      low[axis] = centred ? a - b / 2 : std::min(a, b);
      high[axis] = centred ? a + b / 2 : std::max(a, b);
    }
  }

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  // Whether the intersection is more than `limit` of the union.
  bool overlaps(const Box& other, float limit) const {
    float shared = 1;
    for (const int axis : {0, 1}) {
      shared *= std::max(
          std::min(high[axis], other.high[axis]) - std::max(low[axis], other.low[axis]), 0.0F);
    }
    return shared > 0 && shared / (area() + other.area() - shared) > limit;
  }

  std::array<float, 2> low{}, high{};
};

struct Suppression {
  explicit Suppression(const Call& call) : centred(call.attributes.flag("center_point_box")) {
    const auto given = [&](size_t input) { return call.has(input) && call.in(input).count() > 0; };
    if (given(2)) most = call.in(2).to_int();
    if (given(3)) overlap = static_cast<float>(call.in(3).to_double());
    if (given(4)) threshold = static_cast<float>(call.in(4).to_double());
  }

  // The boxes that one class keeps, best first.
  Ints keep(const float* boxes, std::span<const float> scores) const {
    std::vector<Keyed> candidates;
    cancellable_for(std::ssize(scores), [&](int64_t i) {
      if (threshold ? scores[i] > *threshold : !std::isnan(scores[i]))
        candidates.push_back({~sort_key(scores[i]), i});
    });
    Ints kept;
    std::vector<Box> kept_boxes;
    for (int64_t i = 0, sorted = 0; i < std::ssize(candidates) && std::ssize(kept) < most; ++i) {
      if (i == sorted) {
        // Most candidates are usually never looked at.
        const int64_t more = 256 + 8 * sorted;
        sort_by_key(std::span(candidates).subspan(i), more);
        sorted += more;
      }
      check_cancelled_before(i);
      const Box box(boxes + candidates[i].index * 4, centred);
      if (std::ranges::any_of(kept_boxes, [&](const Box& b) { return b.overlaps(box, overlap); }))
        continue;
      kept.push_back(candidates[i].index);
      kept_boxes.push_back(box);
    }
    return kept;
  }

  bool centred;
  int64_t most = 0;
  float overlap = 0;
  std::optional<float> threshold;
};

void infer_non_max_suppression(Inference& rule) {
  rule.set_type(0, DType::Int64);
  rule.set_shape({Dim::unknown(), 3});
  rule.expect_same_types(0, 1);
  const Dims& scores = rule.shape(1, 3);
  expect_shape(rule, 0, {scores[0], scores[2], 4});
}

void non_max_suppression(Call& call) {
  const Suppression suppression(call);
  const Tensor& scores = call.in(1);
  const int64_t classes = scores.shape[1];
  const int64_t boxes = scores.shape[2];
  std::vector<Ints> kept(boxes > 0 ? scores.shape[0] * classes : 0);
  const int64_t work =
      work_of({scores.count(), 4 + std::clamp<int64_t>(suppression.most, 0, boxes)});
  parallel_for(std::ssize(kept), work, [&](int64_t i, int) {
    kept[i] = suppression.keep(call.in(0).as<float>() + i / classes * boxes * 4,
                               scores.span<float>().subspan(i * boxes, boxes));
  });
  Ints selected;
  for (int64_t i = 0; i < std::ssize(kept); ++i) {
    for (const int64_t box : kept[i])
      selected.insert(selected.end(), {i / classes, i % classes, box});
  }
  call.set(0, Tensor::of(selected).reshaped({std::ssize(selected) / 3, 3}));
}

const Operators registered{
    {.name = "RoiAlign",
     .inputs = {3},
     .types = Floats,
     .flags = Widens,
     .infer = infer_roi_align,
     .kernel = roi_align},
    {.name = "MaxRoiPool",
     .inputs = {2},
     .types = Floats,
     .flags = Widens,
     .infer =
         [](Inference& rule) {
           infer_pooled_regions(rule, 5, rule.attributes.get<Ints>("pooled_shape"));
         },
     .kernel = max_roi_pool},
    {.name = "NonMaxSuppression",
     .inputs = {2, 5},
     .types = Floats,
     .flags = Widens,
     .infer = infer_non_max_suppression,
     .kernel = non_max_suppression},
};

}  // namespace
}  // namespace graphkiln
