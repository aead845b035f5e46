// Global average pooling straight from bytes, with exact sums.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/cpu/quantized/affine.h"
#include "base/system/thread_pool.h"
#include "ops/support/axes.h"

namespace graphkiln::cpu {
namespace {

using Pairs [[gnu::vector_size(16)]] = uint16_t;
// So many rows of bytes add up within 16 bits.
constexpr int64_t kWidth = sizeof(Pairs), kMostRows = 256;
using Sums = std::array<int64_t, kWidth>;

// Sums the first `columns` bytes of rows that are `stride` apart, by column.
Sums column_sums(const uint8_t* x, int64_t rows, int64_t stride, int64_t columns) {
  Sums sums{};
  if (columns < kWidth) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns; ++i) sums[i] += x[row * stride + i];
    }
    return sums;
  }
  for (int64_t first = 0; first < rows; first += kMostRows) {
    Pairs even{};
    Pairs odd{};
#pragma GCC unroll 4
    for (int64_t row = first; row < std::min(rows, first + kMostRows); ++row) {
      Pairs pairs;
      std::memcpy(&pairs, x + row * stride, kWidth);
      even += pairs & 255;
      odd += pairs >> 8;
    }
    for (int64_t i = 0; i < kWidth / 2; ++i) {
      sums[2 * i] += even[i];
      sums[2 * i + 1] += odd[i];
    }
  }
  return sums;
}

int64_t sum_of(const uint8_t* x, int64_t count) {
  const Sums sums = column_sums(x, count / kWidth, kWidth, kWidth);
  return std::accumulate(x + count - count % kWidth, x + count,
                         std::reduce(sums.begin(), sums.end()));
}

struct PlaneMeans {
  static constexpr std::string_view kType = "graphkiln.PlaneMeans";

  float scale;
  int64_t zero;

  void parameters(Parameters p) {
    p("scale", scale);
    p("zero", zero);
  }

  void infer(Inference& rule) const {
    expect_type(rule, 0, DType::UInt8);
    require(zero >= 0 && zero <= 255, "its zero point is no byte");
    rule.set_type(0, DType::Float32);
    Dims shape = rule.shape(0);
    require(shape.size() >= 3, "its input needs at least 3 axes");
    std::fill(shape.begin() + 2, shape.end(), 1);
    rule.set_shape(std::move(shape));
  }

  void bind(Binder& binder) const {
    const View given = binder.input(0);
    const int64_t channels = given.shape[1];
    const int64_t area = count_of(std::span(given.shape).subspan(2));
    const bool interleaved = channels > 1 && area > 1 && given.strides[1] == 1;
    Ints order(given.rank());
    std::iota(order.begin(), order.end(), 0);
    if (interleaved) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    const auto mean = [area, *this](int64_t sum) {
      return static_cast<float>(static_cast<double>(sum - area * zero) * scale /
                                static_cast<double>(area));
    };
    const int64_t width = interleaved ? kWidth : 1;
    const int64_t strips = ceil_div(channels, width);
    const auto run = [=, tasks = given.shape[0] * strips](const Frame& frame) {
      parallel_ranges(tasks, area * width / 8 + 16, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          if (!interleaved) {
            frame.at(1)[task] = mean(sum_of(frame.at<uint8_t>(0) + task * area, area));
            continue;
          }
          const int64_t image = task / strips * channels;
          const int64_t first = task % strips * kWidth;
          const int64_t columns = std::min(kWidth, channels - first);
          const Sums sums =
              column_sums(frame.at<uint8_t>(0) + image * area + first, area, channels, columns);
          std::transform(sums.begin(), sums.begin() + columns, frame.at(1) + image + first, mean);
        }
      });
    };
    binder.emit({.kernel = "plane-means",
                 .reads = {binder.dense_input(0, order)},
                 .writes = {binder.output()},
                 .run = run});
  }
};

Value* average_bytes(Builder& b, const Match& m) {
  const auto affine = affine_of(m.node("real"));
  const auto& shape = m["x"]->fact.shape;
  if (!affine || m["x"]->fact.dtype != DType::UInt8 || !shape || shape->size() < 3) return nullptr;
  AxisSet axes;
  for (const int64_t axis : m["axes"]->constant().to_ints())
    axes.set(normalize_axis(axis, shape->size()));
  if (axes[0] || axes[1] || axes.count() + 2 != shape->size()) return nullptr;
  Value* means = build_node(b, PlaneMeans{affine->scale, affine->zero}, {m["x"]})[0];
  return b.attributes.flag("keepdims", true) ? means : b.op("Squeeze", {means, m["axes"]});
}

const Registration registered({.nodes = {lowered<PlaneMeans>({1})},
                               .region_rules = {
                                   {"mean-of-levels",
                                    {"ReduceMean(real:DequantizeLinear(x, scale, zero?), $axes)"},
                                    average_bytes}}});

}  // namespace
}  // namespace graphkiln::cpu
