// Conversions between float32 and bytes with one scale, and what works on such bytes directly.

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/fusion.h"
#include "backends/cpu/image.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/levels.h"
#include "base/thread_pool.h"
#include "ops/inference.h"
#include "ops/scalar_math.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kLeastPart = 4096, kMostParts = 64;
constexpr int64_t kPoolPixels = 64;

const LevelRoutines& level() { return routines<LevelRoutines>(); }

// Calls `body(part, first, count)` on at most `kMostParts` ranges that cover `total` elements.
void for_parts(int64_t total, FunctionRef<void(int64_t, int64_t, int64_t)> body) {
  const int64_t size = round_up(ceil_div(total, kMostParts), kLeastPart);
  if (size == 0) return;
  parallel_for(ceil_div(total, size), total, [&](int64_t part, int) {
    body(part, part * size, std::min(size, total - part * size));
  });
}

// An element-wise launch that keeps the layout of its first input.
Launch elementwise(Binder& binder, std::string_view kernel) {
  const Ints order = binder.input(0).order();
  return {.kernel = kernel,
          .reads = {binder.dense_input(0, order)},
          .writes = {binder.output(0, order)}};
}

template <bool quantizes>
bool bind_linear(Binder& binder) {
  const DType real = quantizes ? binder.in(0).dtype : binder.out().dtype;
  const DType narrow = quantizes ? binder.out().dtype : binder.in(0).dtype;
  if (real != DType::Float32 || (narrow != DType::UInt8 && narrow != DType::Int8) ||
      binder.in(1).dtype != real || binder.input(1).count() != 1 ||
      binder.attributes().integer("precision", 0) > static_cast<int64_t>(real)) {
    return false;
  }
  Launch launch = elementwise(binder, quantizes ? "quantize" : "dequantize");
  launch.reads.push_back(binder.input(1));
  launch.reads.push_back(binder.has(2) ? binder.input(2)
                                       : binder.constant(Tensor::zeros(narrow, {})));
  launch.run = [total = launch.reads[0].count(),
                flip = narrow == DType::Int8 ? kSignBit : 0](const Frame& frame) {
    const float scale = *frame.at(1);
    const int zero = *frame.at<uint8_t>(2) ^ flip;
    for_parts(total, [&](int64_t, int64_t i, int64_t count) {
      if constexpr (quantizes) {
        level().quantize(frame.at(0) + i, scale, zero, flip, frame.at<uint8_t>(3) + i, count);
      } else {
        level().dequantize(frame.at<uint8_t>(0) + i, scale, zero, flip, frame.at(3) + i, count);
      }
    });
  };
  binder.emit(std::move(launch));
  return true;
}

bool bind_dynamic(Binder& binder) {
  if (binder.in(0).dtype != DType::Float32 || binder.node().outputs.size() != 3) return false;
  Launch launch = elementwise(binder, "dynamic-quantize");
  launch.writes.push_back(binder.output(1));
  launch.writes.push_back(binder.output(2));
  launch.run = [total = launch.reads[0].count()](const Frame& frame) {
    std::array<Range, kMostParts> ranges;
    for_parts(total, [&](int64_t part, int64_t i, int64_t count) {
      ranges.at(part) = level().range(frame.at(0) + i, count);
    });
    const float least = std::ranges::min(ranges, {}, &Range::least).least;
    float most = 0;
    for (const Range& range : ranges) most = larger(most, range.most);
    const float scale = *frame.at(2) = least == most ? 1 : (most - least) / 255;
    const float below_zero = -least;
    auto* zero = frame.at<uint8_t>(3);
    level().quantize(&below_zero, scale, 0, 0, zero, 1);
    for_parts(total, [&](int64_t, int64_t i, int64_t count) {
      level().quantize(frame.at(0) + i, scale, *zero, 0, frame.at<uint8_t>(1) + i, count);
    });
  };
  binder.emit(std::move(launch));
  return true;
}

void infer_flip(Inference& rule) {
  if (rule.dtype(0) != DType::Int8) expect_type(rule, 0, DType::UInt8);
  rule.set_type(0, rule.dtype(0) == DType::Int8 ? DType::UInt8 : DType::Int8);
  infer_same_shape(rule);
}

bool bind_flip(Binder& binder) {
  Launch launch = elementwise(binder, "flip");
  launch.run = [total = launch.reads[0].count()](const Frame& frame) {
    for_parts(total, [&](int64_t, int64_t i, int64_t count) {
      level().flip(frame.at<uint8_t>(0) + i, frame.at<uint8_t>(1) + i, count);
    });
  };
  binder.emit(std::move(launch));
  return true;
}

bool bind_max_pool(Binder& binder) {
  constexpr int64_t kMostTaps = 1024;
  const View x = binder.input(0);
  if (x.dtype != DType::UInt8 || x.rank() > 5 || x.rank() < 3 || binder.node().outputs.size() > 1)
    return false;
  const auto& kernel = binder.attributes().get<Ints>("kernel_shape");
  if (std::ranges::max(kernel) > kMostTaps || count_of(kernel) > kMostTaps) return false;
  const ImageWindow window(binder.attributes(), x.shape, kernel);
  const Ints order = channels_last(x.rank());
  const auto run = [window](const Frame& frame) {
    const int64_t pixels = window.batch * window.output_pixels();
    const int64_t work = pixels * window.taps() * (window.channels / 16 + 4);
    parallel_for(ceil_div(pixels, kPoolPixels), work, [&](int64_t task, int thread) {
      const int64_t first = task * kPoolPixels;
      const int64_t count = std::min(kPoolPixels, pixels - first);
      auto* table = frame.scratch<const uint8_t*>(thread);
      locate_taps<uint8_t>(window, frame.at<uint8_t>(0), frame.at<uint8_t>(1), first, count, table);
      for (int64_t i = 0; i < count; ++i) {
        level().maximum(table + i, count, window.taps(),
                        frame.at<uint8_t>(2) + (first + i) * window.channels, window.channels);
      }
    });
  };
  binder.emit({.kernel = "pool",
               .reads = {binder.dense_input(0, order),
                         binder.constant(Tensor::zeros(x.dtype, {window.channels}))},
               .writes = {binder.output(0, order)},
               .workspace = kPoolPixels * window.taps() * sizeof(uint8_t*),
               .run = run});
  return true;
}

// Flips the sign bit of each byte, and with it the type.
const Operators operators{{.name = "graphkiln.Flip", .infer = infer_flip}};
const Restorable restorable{"graphkiln.Flip"};

const Kernels kernels{
    {"QuantizeLinear", bind_linear<true>},
    {"DequantizeLinear", bind_linear<false>},
    {"DynamicQuantizeLinear", bind_dynamic},
    {"graphkiln.Flip", bind_flip},
    {"MaxPool", bind_max_pool},
};

}  // namespace
}  // namespace graphkiln::cpu
