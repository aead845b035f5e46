// Conversions between float32 and 16-bit floats, or bytes with one scale for many.

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/microkernels/conversions.h"
#include "backends/cpu/registry.h"
#include "backends/cpu/weight_cache.h"
#include "base/system/memory.h"
#include "base/system/thread_pool.h"
#include "ops/support/axes.h"
#include "ops/support/scalar_math.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kLeastPart = 4096, kMostParts = 64, kLeastSlice = 64;

const ConversionRoutines& all() { return routines<ConversionRoutines>(); }

ConversionRoutines::Pair casts_of(DType narrow) {
  return narrow == DType::Float16    ? all().float16
         : narrow == DType::BFloat16 ? all().bfloat16
                                     : ConversionRoutines::Pair{};
}

// Calls `body(part, first, count)` on at most `kMostParts` ranges that cover `total` elements.
void for_parts(int64_t total, FunctionRef<void(int64_t, int64_t, int64_t)> body) {
  const int64_t size = round_up(ceil_div(total, kMostParts), kLeastPart);
  if (size == 0) return;
  parallel_for(ceil_div(total, size), total, [&](int64_t part, int) {
    body(part, part * size, std::min(size, total - part * size));
  });
}

void run(Conversion routine, const void* from, void* to, int64_t total, ByteScale scale = {}) {
  for_parts(total, [&](int64_t, int64_t i, int64_t count) { routine(from, to, i, count, scale); });
}

// Inputs after the first are scales and zero points: one, or one for each slice along `axis`.
void emit(Binder& binder, std::string_view name, Conversion routine, int flip = 0,
          size_t axis = 0) {
  Launch launch = binder.elementwise(name);
  for (const size_t i : {1, 2})
    launch.reads.push_back(binder.has(i) ? binder.dense_input(i) : View{});
  const int64_t total = launch.reads[0].count();
  const int64_t scales = binder.has(1) ? launch.reads[1].count() : 1;
  const int64_t slice = scales > 1 ? launch.writes[0].strides[axis] : total;
  launch.run = [=](const Frame& frame) {
    for_parts(total, [&](int64_t, int64_t first, int64_t count) {
      for (int64_t i = first, n = first / slice; i < first + count; i = ++n * slice) {
        const int zero = frame.at(2) != nullptr ? frame.at<uint8_t>(2)[n % scales] : 0;
        routine(frame.at(0), frame.at(3), i, std::min((n + 1) * slice, first + count) - i,
                {frame.at(1) != nullptr ? frame.at(1)[n % scales] : 1, zero ^ flip, flip});
      }
    });
  };
  binder.emit(std::move(launch));
}

bool bind_cast(Binder& binder) {
  const DType from = binder.input(0).dtype;
  const DType to = binder.out().dtype;
  const Conversion routine = to == DType::Float32     ? casts_of(from).widen
                             : from == DType::Float32 ? casts_of(to).narrow
                                                      : nullptr;
  if (routine != nullptr) emit(binder, "cast", routine);
  return routine != nullptr;
}

template <bool quantizes>
bool bind_linear(Binder& binder) {
  const DType real = quantizes ? binder.in(0).dtype : binder.out().dtype;
  const DType narrow = quantizes ? binder.out().dtype : binder.in(0).dtype;
  if (real != DType::Float32 || (narrow != DType::UInt8 && narrow != DType::Int8) ||
      binder.in(1).dtype != real ||
      binder.attributes().integer("precision", 0) > static_cast<int64_t>(real)) {
    return false;
  }
  size_t axis = 0;
  if (binder.input(1).count() != 1) {
    const View x = binder.input(0);
    axis = normalize_axis(binder.attributes().integer("axis", 1), x.rank());
    const bool has_long_slices = x.strides[axis] >= kLeastSlice && x.is_dense(x.order());
    if (!has_long_slices || binder.attributes().flag("block_size")) return false;
  }
  emit(binder, quantizes ? "quantize" : "dequantize",
       quantizes ? all().bytes.narrow : all().bytes.widen, narrow == DType::Int8 ? kSignBit : 0,
       axis);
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
      ranges.at(part) = all().range(frame.at(0) + i, count);
    });
    const float least = std::ranges::min(ranges, {}, &Range::least).least;
    float most = 0;
    for (const Range& range : ranges) most = larger(most, range.most);
    const float scale = *frame.at(2) = least == most ? 1 : (most - least) / 255;
    const float below_zero = -least;
    auto* zero = frame.at<uint8_t>(3);
    all().bytes.narrow(&below_zero, zero, 0, 1, {scale});
    run(all().bytes.narrow, frame.at(0), frame.at(1), total, {scale, *zero});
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
  void bind(Binder& binder) const { emit(binder, "flip", all().flip); }
};

// A cast of weights that constant folding leaves alone. Lowering widens them just before they are
// packed, narrow again, so that only one tensor at a time is ever float32.
struct WidenWeights {
  static constexpr std::string_view kType = "graphkiln.WidenWeights";

  void infer(Inference& rule) const {
    require(casts_of(rule.dtype(0)).widen != nullptr, "its input has no 16-bit floats");
    rule.set_type(0, DType::Float32);
    infer_same_shape(rule);
  }
  void bind(Binder& binder) const { bind_cast(binder); }
};

Value* widen_weights(Builder& b, const Match& m) {
  const Tensor& narrow = m["w"]->constant();
  const Tensor wide = empty_weights(DType::Float32, narrow.shape);
  run(casts_of(narrow.dtype).widen, narrow.data, wide.data, narrow.count());
  release_pages(narrow.owner, narrow.data, narrow.bytes());
  return b.constant(wide);
}

const Registration registered({
    .nodes = {lowered<Flip>({1}), lowered<WidenWeights>({1})},
    .node_rules = {{"widen-weights", {"graphkiln.WidenWeights($w)"}, widen_weights}},
    .kernels = {{"Cast", bind_cast},
                {"QuantizeLinear", bind_linear<true>},
                {"DequantizeLinear", bind_linear<false>},
                {"DynamicQuantizeLinear", bind_dynamic}},
});

}  // namespace
}  // namespace graphkiln::cpu
