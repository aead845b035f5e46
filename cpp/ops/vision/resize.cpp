// Resize. Each axis maps its outputs to input coordinates once. Nearest neighbours are then one
// gather, and interpolation is one pass per axis that changes.

#include <bit>
#include <numeric>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/support/choice.h"
#include "ops/support/map_blocks.h"
#include "ops/support/operands.h"
#include "ops/support/scalar_math.h"
#include "ops/vision/resampling.h"
#include "ops/vision/sampler.h"

namespace graphkiln {
namespace {

enum Input : uint8_t { kData, kRoi, kScales, kSizes };
enum class Mode : uint8_t { Nearest, Linear, Cubic };
enum class Rounding : uint8_t { PreferFloor, PreferCeil, Floor, Ceil };
enum class Aspect : uint8_t { Stretch, NotLarger, NotSmaller };
enum class Mapping : uint8_t { HalfPixel, Symmetric, PyTorch, Corners, Asymmetric, Crop, Centres };

struct Method {
  explicit Method(const Attributes& a)
      : mode(choice<Mode>(a, "mode", {"nearest", "linear", "cubic"})),
        rounding(choice<Rounding>(a, "nearest_mode",
                                  {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
        aspect(choice<Aspect>(a, "keep_aspect_ratio_policy",
                              {"stretch", "not_larger", "not_smaller"})),
        mapping(choice<Mapping>(
            a, "coordinate_transformation_mode",
            {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
             "asymmetric", "tf_crop_and_resize", "tf_half_pixel_for_nn"})),
        antialias(a.flag("antialias")),
        exclude_outside(a.flag("exclude_outside")),
        cubic_a(a.real("cubic_coeff_a", -0.75)) {}

  Mode mode;
  Rounding rounding;
  Aspect aspect;
  Mapping mapping;
  bool antialias, exclude_outside;
  double cubic_a;
};

// A scale as a fraction, so that one which comes from sizes is exact.
struct Ratio {
  double output = 1, input = 1;
  double value() const { return output / input; }
};

// The one scale of all axes under a policy that keeps the aspect ratio.
Ratio common_ratio(Aspect aspect, const Ints& sizes, const Shape& shape, const Ints& axes) {
  std::vector<Ratio> ratios;
  for (size_t i = 0; i < axes.size(); ++i) {
    require(shape[axes[i]] > 0, "an empty image has no aspect ratio to keep");
    ratios.push_back({static_cast<double>(sizes[i]), static_cast<double>(shape[axes[i]])});
  }
  return aspect == Aspect::NotLarger ? std::ranges::min(ratios, {}, &Ratio::value)
                                     : std::ranges::max(ratios, {}, &Ratio::value);
}

int64_t whole_size(double size) {
  require(size < 0x1p62, "a size overflows 64 bits");
  return static_cast<int64_t>(std::floor(bounded(size)));
}

Dim scaled(const Dim& size, double scale) {
  require(scale > 0, "its scales must be positive, but one is ", scale);
  if (scale == std::floor(scale)) return size * whole_size(scale);
  if (int exponent = 0; std::frexp(scale, &exponent) == 0.5) return size / whole_size(1 / scale);
  if (!size.is_constant()) return Dim::unknown();
  // A scale is only a float32, and 10 times 0.7 is meant to be 7.
  return whole_size(static_cast<float>(static_cast<double>(size.value()) * scale));
}

// Older opsets leave an input out by making it empty.
bool is_given(Inference& rule, size_t input) {
  if (!rule.has(input)) return false;
  const Dim count = product(rule.shape(input));
  if (!count.is_constant()) Inference::postpone();
  return count != 0;
}

Dims requested_sizes(Inference& rule, const Ints& axes, Aspect aspect) {
  const bool by_sizes = is_given(rule, kSizes);
  require(by_sizes != is_given(rule, kScales), "it needs either scales or sizes");
  expect_shape(rule, by_sizes ? kSizes : kScales, {std::ssize(axes)});
  Dims sizes(axes.size());
  if (!by_sizes) {
    rule.expect(kScales, Floats);
    const std::vector<double> scales = rule.tensor(kScales).to_doubles();
    for (size_t i = 0; i < axes.size(); ++i) sizes[i] = scaled(rule.shape(0)[axes[i]], scales[i]);
    return sizes;
  }
  if (aspect == Aspect::Stretch) return rule.elements(kSizes);
  const auto shape = rule.in(0).concrete_shape();
  if (!shape) Inference::postpone();
  const Ratio ratio = common_ratio(aspect, rule.ints(kSizes), *shape, axes);
  for (size_t i = 0; i < axes.size(); ++i) {
    sizes[i] =
        whole_size(static_cast<double>((*shape)[axes[i]]) * ratio.output / ratio.input + 0.5);
  }
  return sizes;
}

void infer_resize(Inference& rule) {
  const Method method(rule.attributes);
  if (method.mode != Mode::Nearest) rule.expect(0, Numbers);
  Dims shape = rule.shape(0);
  const Ints axes = listed_axes(rule.attributes, shape.size());
  for (const int64_t axis : axes) shape[axis] = Dim::unknown();
  rule.set_shape(shape);
  if (method.mapping == Mapping::Crop && is_given(rule, kRoi))
    expect_shape(rule, kRoi, {2 * std::ssize(axes)});
  const Dims sizes = requested_sizes(rule, axes, method.aspect);
  for (size_t i = 0; i < axes.size(); ++i) {
    require(rule.shape(0)[axes[i]] != 0 || !differ(sizes[i], 0), "it cannot enlarge an empty axis");
    shape[axes[i]] = sizes[i];
  }
  rule.set_shape(std::move(shape));
}

struct Axis {
  int64_t input, output;
  Ratio ratio;
  double start = 0, end = 1;  // of the crop
  bool coarse = false;        // the scale has only float32's precision

  bool changes() const { return input != output || ratio.value() != 1 || start != 0 || end != 1; }

  double unscaled(double x) const {
    const double exact = x * ratio.input / ratio.output;
    // Lest 3 / 0.6 fall just short of 5, and pick the neighbour before it.
    return coarse && exact < 0x1p20 ? static_cast<float>(exact) : exact;
  }

  // The input coordinate of an output.
  double source(Mapping mapping, int64_t index) const {
    const auto x = static_cast<double>(index);
    const auto last = static_cast<double>(input - 1);
    const auto steps = static_cast<double>(output - 1);
    switch (mapping) {
      case Mapping::Symmetric: return last / 2 + unscaled(x - steps / 2);
      case Mapping::PyTorch: return output > 1 ? unscaled(x + 0.5) - 0.5 : 0;
      case Mapping::Corners: return output > 1 ? x * last / steps : 0;
      case Mapping::Asymmetric: return unscaled(x);
      case Mapping::Crop:
        return output > 1 ? start * last + x * (end - start) * last / steps
                          : (start + end) * last / 2;
      case Mapping::Centres: return unscaled(x + 0.5);
      default: return unscaled(x + 0.5) - 0.5;
    }
  }
};

std::vector<Axis> axes_of(const Call& call, const Method& method) {
  const auto numbers = [&](size_t input) {
    return call.has(input) ? call.in(input).to_doubles() : std::vector<double>{};
  };
  const Shape& shape = call.in(0).shape;
  std::vector<Axis> axes;
  for (size_t i = 0; i < shape.size(); ++i) axes.push_back({shape[i], call.out().shape[i]});
  Ints listed = listed_axes(call.attributes, shape.size());
  for (int64_t& axis : listed) axis = static_cast<int64_t>(call.place_of(axis));
  const std::vector<double> scales = numbers(kScales);
  const std::vector<double> roi =
      method.mapping == Mapping::Crop ? numbers(kRoi) : std::vector<double>{};
  for (size_t i = 0; i < listed.size(); ++i) {
    Axis& axis = axes[listed[i]];
    if (!scales.empty()) {
      axis.ratio.output = scales[i];
      axis.coarse = method.mode == Mode::Nearest;
    } else if (method.aspect == Aspect::Stretch) {
      axis.ratio = {static_cast<double>(axis.output), static_cast<double>(axis.input)};
    } else {
      axis.ratio = common_ratio(method.aspect, call.in(kSizes).to_ints(), shape, listed);
    }
    if (roi.empty()) continue;
    axis.start = roi[i];
    axis.end = roi[listed.size() + i];
    require(!std::isunordered(axis.start, axis.end), "its roi holds a NaN");
  }
  return axes;
}

double rounded(double x, Rounding rounding) {
  switch (rounding) {
    case Rounding::PreferFloor: return std::ceil(x - 0.5);
    case Rounding::PreferCeil: return std::floor(x + 0.5);
    case Rounding::Floor: return std::floor(x);
    default: return std::ceil(x);
  }
}

// What each output copies: its nearest input, or itself if it is interpolated already. It is
// `kOutside` where a crop reaches beyond the input.
AxisIndices picks_along(const Axis& axis, const Method& method) {
  if (!axis.changes()) return AxisIndices::all(axis.output);
  const auto last = static_cast<double>(axis.input - 1);
  AxisIndices picks;
  cancellable_for(axis.output, [&](int64_t i) {
    const double x = bounded(axis.source(method.mapping, i));
    if (method.mapping == Mapping::Crop && (x < 0 || x > last)) {
      picks.append(kOutside);
    } else if (method.mode == Mode::Nearest) {
      picks.append(static_cast<int64_t>(std::clamp(rounded(x, method.rounding), 0.0, last)));
    } else {
      picks.append(i);
    }
  });
  return picks;
}

// Interpolates along one axis. Every output has the same number of taps.
template <class T>
class Pass {
 public:
  Pass(const Axis& axis, const Method& method, AxisSplit split)
      : split_(split), outputs_(axis.output) {
    const double squeeze = method.antialias ? std::min(axis.ratio.value(), 1.0) : 1;
    const bool cubic = method.mode == Mode::Cubic;
    width_ = 2 * static_cast<int64_t>(std::ceil((cubic ? 2 : 1) / squeeze));
    std::vector<double> weights(width_);
    taps_.reserve(checked_multiply(outputs_, width_));
    cancellable_for(outputs_, [&](int64_t output) {
      check_cancelled_before(width_);
      const double x = bounded(axis.source(method.mapping, output));
      const int64_t first = static_cast<int64_t>(std::floor(x)) + 1 - width_ / 2;
      for (int64_t k = 0; k < width_; ++k) {
        const double distance = (static_cast<double>(first + k) - x) * squeeze;
        weights[k] = cubic ? cubic_weight(distance, method.cubic_a) : linear_weight(distance);
        if (method.exclude_outside && (first + k < 0 || first + k >= axis.input)) weights[k] = 0;
      }
      const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
      for (int64_t k = 0; k < width_; ++k) {
        taps_.push_back({resolved(first + k, axis.input, Beyond::Border) * split.inner,
                         static_cast<T>(total != 0 ? weights[k] / total : 0)});
      }
    });
  }

  int64_t result_size() const { return split_.outer * outputs_ * split_.inner; }

  AxisTaps listed(size_t axis) const {
    AxisTaps lists{axis, std::vector<Ints>(width_), std::vector<std::vector<double>>(width_)};
    for (size_t i = 0; i < taps_.size(); ++i) {
      lists.sources[i % width_].push_back(taps_[i].offset / split_.inner);
      lists.weights[i % width_].push_back(taps_[i].weight);
    }
    return lists;
  }

  void operator()(const T* x, T* y) const {
    if (split_.inner == 1) {
      return parallel_ranges(split_.outer, outputs_ * width_, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row)
          along_row(x + row * split_.length, y + row * outputs_);
      });
    }
    parallel_ranges(split_.outer * outputs_, split_.inner * width_,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t row = begin; row < end; ++row) {
                        blend_rows(x + row / outputs_ * split_.length * split_.inner,
                                   &taps_[row % outputs_ * width_], y + row * split_.inner);
                      }
                    });
  }

 private:
  struct Tap {
    int64_t offset;
    T weight;
  };

  // `Lanes` neighbouring outputs. Fixed counts let the compiler use vector registers.
  template <int Lanes>
  void blend(const T* x, const Tap* tap, T* y) const {
    std::array<T, Lanes> sums{};
    for (const Tap* end = tap + width_; tap < end; tap += 2) {
#pragma GCC unroll 16
      for (int i = 0; i < Lanes; ++i) {
        sums[i] += tap[0].weight * x[tap[0].offset + i] + tap[1].weight * x[tap[1].offset + i];
      }
    }
    std::ranges::copy(sums, y);
  }

  void along_row(const T* x, T* y) const {
    if (width_ == 2) {
      return cancellable_for(outputs_, [x, y, taps = taps_.data()](int64_t i) {
        const auto [a, b] = std::pair(taps[2 * i], taps[2 * i + 1]);
        y[i] = T{} + (a.weight * x[a.offset] + b.weight * x[b.offset]);  // the sum of `blend`
      });
    }
    cancellable_for(outputs_, [&](int64_t i) { blend<1>(x, &taps_[i * width_], y + i); });
  }

  void blend_rows(const T* x, const Tap* taps, T* y) const {
    int64_t i = 0;
    for (; i + 16 <= split_.inner; i += 16) blend<16>(x + i, taps, y + i);
    for (; i + 4 <= split_.inner; i += 4) blend<4>(x + i, taps, y + i);
    for (; i < split_.inner; ++i) blend<1>(x + i, taps, y + i);
  }

  AxisSplit split_;
  int64_t outputs_, width_;
  std::vector<Tap> taps_;
};

// The axes that change. Passes along inner axes cost most, so they come when the data is smallest.
std::vector<size_t> pass_order(const std::vector<Axis>& axes) {
  std::vector<size_t> order;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (axes[i].changes() && axes[i].output <= axes[i].input) order.push_back(i);
  }
  for (size_t i = axes.size(); i-- > 0;) {
    if (axes[i].output > axes[i].input) order.push_back(i);
  }
  return order;
}

// Takes one plane at a time through all passes, so that what lies between them stays in cache.
template <class T>
void interpolate(const Tensor& x, const std::vector<Axis>& axes, const Method& method,
                 const Tensor& y) {
  const std::vector<size_t> order = pass_order(axes);
  const size_t leading = std::ranges::min(order);
  const int64_t planes = count_of(std::span(x.shape).first(leading));
  Shape shape = x.shape;
  std::fill_n(shape.begin(), leading, 1);
  std::vector<Pass<T>> passes;
  for (const size_t axis : order) {
    passes.emplace_back(axes[axis], method, AxisSplit(shape, axis));
    shape[axis] = axes[axis].output;
  }
  const int64_t inputs = x.count() / planes;
  const int64_t outputs = y.count() / planes;
  parallel_ranges(planes, 2 * (inputs + outputs), [&](int64_t begin, int64_t end) {
    std::vector<Tensor> between(passes.size() - 1);
    for (size_t i = 0; i < between.size(); ++i)
      between[i] = Tensor::empty(x.dtype, {passes[i].result_size()});
    for (int64_t plane = begin; plane < end; ++plane) {
      const T* from = x.as<T>() + plane * inputs;
      for (size_t i = 0; i < passes.size(); ++i) {
        T* to = i < between.size() ? between[i].as<T>() : y.as<T>() + plane * outputs;
        passes[i](from, to);
        from = to;
      }
    }
  });
}

void round_into_range(std::span<double> values, DType dtype) {
  const bool is_signed = is(dtype, Signed);
  const double limit = std::ldexp(1, bits_of(dtype) - (is_signed ? 1 : 0));
  const double most = std::floor(std::nextafter(limit, 0));
  cancellable_for(std::ssize(values), [&](int64_t i) {
    values[i] = std::clamp(std::nearbyint(values[i]), is_signed ? -limit : 0, most);
  });
}

// Float32 has digits enough for bytes.
template <class Byte>
void interpolate_bytes(const Tensor& x, const std::vector<Axis>& axes, const Method& method,
                       const Tensor& y) {
  const Tensor from = Tensor::empty(DType::Float32, x.shape);
  const Tensor to = Tensor::empty(DType::Float32, y.shape);
  map_blocks<Byte>(from, [](Byte value) { return static_cast<float>(value); }, x);
  interpolate<float>(from, axes, method, to);
  const auto nearest = [](float value) {
    // Adding this leaves no room for a fraction, so the low bits of the sum are the integer.
    constexpr float kShift = 0x1.8p23F;
    const auto whole = static_cast<int32_t>(std::bit_cast<uint32_t>(value + kShift) -
                                            std::bit_cast<uint32_t>(kShift));
    return static_cast<Byte>(std::clamp<int32_t>(whole, kLowest<Byte>, kHighest<Byte>));
  };
  map_blocks<float>(y, nearest, to);
}

void interpolate_any_type(const Tensor& x, const std::vector<Axis>& axes, const Method& method,
                          const Tensor& y) {
  if (x.dtype == DType::UInt8) return interpolate_bytes<uint8_t>(x, axes, method, y);
  if (x.dtype == DType::Int8) return interpolate_bytes<int8_t>(x, axes, method, y);
  const bool integers = is(x.dtype, Integers);
  const DType dtype = integers ? DType::Float64 : widened(x.dtype);
  const Tensor wide = dtype == y.dtype ? y : Tensor::empty(dtype, y.shape);
  dispatch_floats(dtype,
                  [&]<class T>() { interpolate<T>(converted(x, dtype), axes, method, wide); });
  if (integers) round_into_range(wide.span<double>(), y.dtype);
  if (dtype != y.dtype) convert(wide, y);
}

void resize(Call& call) {
  const Method method(call.attributes);
  const std::vector<Axis> axes = axes_of(call, method);
  Tensor x = call.in(0);
  if (method.mode != Mode::Nearest && std::ranges::any_of(axes, &Axis::changes)) {
    if (method.mapping != Mapping::Crop) return interpolate_any_type(x, axes, method, call.out());
    x = Tensor::empty(x.dtype, call.out().shape);
    interpolate_any_type(call.in(0), axes, method, x);
  }
  std::vector<AxisIndices> picks(axes.size());
  for (size_t i = 0; i < axes.size(); ++i) picks[i] = picks_along(axes[i], method);
  const Tensor beyond = Tensor::scalar(call.attributes.real("extrapolation_value", 0));
  const Tensor fill =
      is(x.dtype, Numbers | Bools) ? converted(beyond, x.dtype) : Tensor::zeros(x.dtype, {});
  take_per_axis(x, picks, fill, call.out());
}

void expand_upsample(Builder& b) {
  b.replace(b.op("Resize", {b.in(0), nullptr, b.in(1)},
                 {{"mode", std::string(b.attributes.text("mode", "nearest"))},
                  {"coordinate_transformation_mode", std::string("asymmetric")},
                  {"nearest_mode", std::string("floor")}}));
}

const Operators registered{
    {.name = "Resize", .inputs = {1, 4}, .infer = infer_resize, .kernel = resize},
    {.name = "Upsample", .inputs = {2}, .since = 7, .expand = expand_upsample},
};

}  // namespace

std::vector<AxisTaps> resize_taps(const Call& call) {
  const Method method(call.attributes);
  const std::vector<Axis> axes = axes_of(call, method);
  std::vector<AxisTaps> taps;
  for (const size_t i : pass_order(axes)) {
    taps.push_back(method.mode == Mode::Nearest
                       ? AxisTaps{i, {picks_along(axes[i], method).indices()}}
                       : Pass<double>(axes[i], method, {call.in(0).shape, i}).listed(i));
  }
  return taps;
}

}  // namespace graphkiln
