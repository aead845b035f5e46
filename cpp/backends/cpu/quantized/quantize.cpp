// Conversions between float32 and bytes with one scale.

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/microkernels/quantize.h"
#include "backends/cpu/registry.h"
#include "base/system/thread_pool.h"
#include "ops/support/scalar_math.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kLeastPart = 4096, kMostParts = 64;

const QuantizeRoutines& bytes() { return routines<QuantizeRoutines>(); }

// Calls `body(part, first, count)` on at most `kMostParts` ranges that cover `total` elements.
void for_parts(int64_t total, FunctionRef<void(int64_t, int64_t, int64_t)> body) {
  const int64_t size = round_up(ceil_div(total, kMostParts), kLeastPart);
  if (size == 0) return;
  parallel_for(ceil_div(total, size), total, [&](int64_t part, int) {
    body(part, part * size, std::min(size, total - part * size));
  });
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
  Launch launch = binder.elementwise(quantizes ? "quantize" : "dequantize");
  launch.reads.push_back(binder.input(1));
  launch.reads.push_back(binder.has(2) ? binder.input(2)
                                       : binder.constant(Tensor::zeros(narrow, {})));
  launch.run = [total = launch.reads[0].count(),
                flip = narrow == DType::Int8 ? kSignBit : 0](const Frame& frame) {
    const float scale = *frame.at(1);
    const int zero = *frame.at<uint8_t>(2) ^ flip;
    for_parts(total, [&](int64_t, int64_t i, int64_t count) {
      if constexpr (quantizes) {
        bytes().quantize(frame.at(0) + i, scale, zero, flip, frame.at<uint8_t>(3) + i, count);
      } else {
        bytes().dequantize(frame.at<uint8_t>(0) + i, scale, zero, flip, frame.at(3) + i, count);
      }
    });
  };
  binder.emit(std::move(launch));
  return true;
}

bool bind_dynamic(Binder& binder) {
  if (binder.in(0).dtype != DType::Float32 || binder.node().outputs.size() != 3) return false;
  Launch launch = binder.elementwise("dynamic-quantize");
  launch.writes.push_back(binder.output(1));
  launch.writes.push_back(binder.output(2));
  launch.run = [total = launch.reads[0].count()](const Frame& frame) {
    std::array<Range, kMostParts> ranges;
    for_parts(total, [&](int64_t part, int64_t i, int64_t count) {
      ranges.at(part) = bytes().range(frame.at(0) + i, count);
    });
    const float least = std::ranges::min(ranges, {}, &Range::least).least;
    float most = 0;
    for (const Range& range : ranges) most = larger(most, range.most);
    const float scale = *frame.at(2) = least == most ? 1 : (most - least) / 255;
    const float below_zero = -least;
    auto* zero = frame.at<uint8_t>(3);
    bytes().quantize(&below_zero, scale, 0, 0, zero, 1);
    for_parts(total, [&](int64_t, int64_t i, int64_t count) {
      bytes().quantize(frame.at(0) + i, scale, *zero, 0, frame.at<uint8_t>(1) + i, count);
    });
  };
  binder.emit(std::move(launch));
  return true;
}

// Flips the sign bit of each byte, and with it the type.
struct Flip {
  static constexpr std::string_view kType = "graphkiln.Flip";

  void infer(Inference& rule) const {
    if (rule.dtype(0) != DType::Int8) expect_type(rule, 0, DType::UInt8);
    rule.set_type(0, rule.dtype(0) == DType::Int8 ? DType::UInt8 : DType::Int8);
    infer_same_shape(rule);
  }

  void bind(Binder& binder) const {
    Launch launch = binder.elementwise("flip");
    launch.run = [total = launch.reads[0].count()](const Frame& frame) {
      for_parts(total, [&](int64_t, int64_t i, int64_t count) {
        bytes().flip(frame.at<uint8_t>(0) + i, frame.at<uint8_t>(1) + i, count);
      });
    };
    binder.emit(std::move(launch));
  }
};

const Registration registered({
    .nodes = {lowered<Flip>({1})},
    .kernels = {{"QuantizeLinear", bind_linear<true>},
                {"DequantizeLinear", bind_linear<false>},
                {"DynamicQuantizeLinear", bind_dynamic}},
});

}  // namespace
}  // namespace graphkiln::cpu
