// Operators that scale elements by statistics of their neighbours.

#include <cmath>
#include <numeric>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "base/tensor/convert.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/broadcast.h"
#include "ops/support/rows.h"

namespace graphkiln {
namespace {

float epsilon_of(const Attributes& attributes) { return attributes.real("epsilon", 1e-5F); }

struct Moments {
  double mean, inverse_deviation;
};

// Gives each row along `axes` of the input, seen in `shape`, unit variance about its mean, or about
// zero without `centre`. The variance takes a second pass, since the mean of squares cancels
// against the squared mean.
std::vector<Moments> standardize(Call& call, const Shape& shape, AxisSet axes, bool centre = true) {
  const double epsilon = epsilon_of(call.attributes);
  const Tensor input = call.in(0).reshaped(shape);
  int64_t rows = 1;
  for (size_t axis = 0; axis < input.rank(); ++axis) rows *= axes[axis] ? 1 : input.shape[axis];
  std::vector<Moments> moments = cancellable_vector<Moments>(rows);
  dispatch_floats(input.dtype, [&]<class T>() {
    map_rows<T>(input, call.out().reshaped(shape), axes, [&](auto x, auto y, int64_t row) {
      const auto count = static_cast<double>(x.size());
      double sum = 0;
      if (centre) cancellable_for(std::ssize(x), [&](int64_t i) { sum += x[i]; });
      const double mean = centre ? sum / count : 0;
      double squares = 0;
      cancellable_for(std::ssize(x), [&](int64_t i) { squares += (x[i] - mean) * (x[i] - mean); });
      const double factor = 1 / std::sqrt(squares / count + epsilon);
      cancellable_for(std::ssize(x),
                      [&](int64_t i) { y[i] = static_cast<T>((x[i] - mean) * factor); });
      moments[row] = {mean, factor};
    });
  });
  return moments;
}

void scale_and_shift(const Tensor& y, const Tensor& scale, const Tensor& bias) {
  dispatch_floats(y.dtype, [&]<class T>() {
    map_elements<T, T, T>(
        y, [](T x, T factor, T term) { return x * factor + term; }, y, converted(scale, y.dtype),
        bias ? converted(bias, y.dtype) : Tensor::scalar(-T{0}));
  });
}

void infer_scale_and_bias(Inference& rule) {
  infer_same_shape(rule);
  for (const size_t input : {1, 2}) {
    if (!rule.has(input)) continue;
    rule.expect(input, Floats);
    expect_broadcasts_to(rule.shape(input), rule.shape(0), input == 1 ? "the scale" : "the bias");
  }
}

void infer_layer_norm(Inference& rule) {
  const DType stash = dtype_from_onnx(rule.attributes.integer("stash_type", 1));
  require(is(stash, Floats), "stash_type cannot be ", stash);
  for (const size_t output : {1, 2}) rule.set_type(output, stash);
  infer_scale_and_bias(rule);
  Dims shape = rule.shape(0);
  for (size_t axis = rule.axis(-1); axis < shape.size(); ++axis) shape[axis] = 1;
  for (const size_t output : {1, 2}) rule.set_shape(output, shape);
}

void layer_norm(Call& call) {
  const std::vector<Moments> moments =
      standardize(call, call.in(0).shape, axes_from(call.axis(-1)));
  scale_and_shift(call.out(), call.in(1), call.has(2) ? call.in(2) : Tensor{});
  for (size_t output = 1; output < call.output_count(); ++output) {
    std::vector<double> values(moments.size());
    std::ranges::transform(moments, values.begin(),
                           output == 1 ? &Moments::mean : &Moments::inverse_deviation);
    convert(Tensor::of(values), call.out(output));
  }
}

void infer_rms_norm(Inference& rule) {
  infer_scale_and_bias(rule);
  rule.axis(-1);
}

// The result has the scale's type.
void expand_rms_norm(Builder& b) {
  const DType from = b.in(0)->fact.dtype;
  const DType to = b.in(1)->fact.dtype;
  if (from == to || from == DType::Undefined || to == DType::Undefined) return;
  const DType wide = from == DType::Float64 ? from : widened(to);
  b.replace(
      b.cast(b.op(b.node.type, {b.cast(b.in(0), wide), b.cast(b.in(1), wide)}, b.attributes), to));
}

void rms_norm(Call& call) {
  standardize(call, call.in(0).shape, axes_from(call.axis(-1)), false);
  scale_and_shift(call.out(), call.in(1), {});
}

// All inputs but the first hold one number for each channel. A vector has one channel.
void infer_channels(Inference& rule) {
  infer_same_shape(rule);
  const Dims& shape = rule.shape(0);
  require(!shape.empty(), "its input is a scalar");
  for (size_t input = 1; input < rule.input_count(); ++input) {
    rule.expect(input, Floats);
    unify(shape.size() > 1 ? shape[1] : 1, rule.shape(input, 1)[0], "the numbers of channels");
  }
}

// An input with one number for each channel, in the shape and type that suit the first input.
Tensor per_channel(Call& call, size_t input) {
  Shape shape(std::max<size_t>(call.in(0).rank() - 1, 1), 1);
  shape[0] = call.in(input).count();
  return converted(call.in(input), call.in(0).dtype).reshaped(shape);
}

void instance_norm(Call& call) {
  standardize(call, call.in(0).shape, axes_from(2));
  scale_and_shift(call.out(), per_channel(call, 1), per_channel(call, 2));
}

void expect_channels(Inference& rule) {
  require(rule.rank(0) >= 2, "its input has shape ", rule.shape(0), ", which lacks channels");
}

void infer_group_norm(Inference& rule) {
  const int64_t groups = rule.attributes.get<int64_t>("num_groups");
  infer_channels(rule);
  expect_channels(rule);
  const Dim& channels = rule.shape(0)[1];
  require(groups > 0 && !differ(channels / groups * groups, channels), "cannot divide ", channels,
          " channels into ", groups, " groups");
}

void group_norm(Call& call) {
  const int64_t rows = call.in(0).shape[0] * call.attributes.get<int64_t>("num_groups");
  standardize(call, {rows, call.in(0).count() / rows}, only(1));
  scale_and_shift(call.out(), per_channel(call, 1), per_channel(call, 2));
}

void batch_norm(Call& call) {
  const float epsilon = epsilon_of(call.attributes);
  const Tensor variance = per_channel(call, 4);
  const Tensor factors = Tensor::empty(variance.dtype, variance.shape);
  dispatch_floats(factors.dtype, [&]<class T>() {
    map_elements<T, T>(
        factors, [=](T scale, T square) { return scale / std::sqrt(square + epsilon); },
        per_channel(call, 1), variance);
    map_elements<T, T, T, T>(
        call.out(), [](T x, T mean, T factor, T bias) { return (x - mean) * factor + bias; },
        call.in(0), per_channel(call, 3), factors, per_channel(call, 2));
  });
}

struct Statistics {
  Value *mean, *deviations, *variance;
};

// Of the first input, in at least float32 and with its rank.
Statistics statistics_over(Builder& b, const Ints& axes) {
  Value* x = b.cast(b.in(0), widened(b.in(0)->fact.dtype));
  Value* mean = b.op("ReduceMean", {x, b.ints(axes)});
  Value* deviations = b.op("Sub", {x, mean});
  Value* squares = b.op("Mul", {deviations, deviations});
  return {mean, deviations, b.op("ReduceMean", {squares, b.ints(axes)})};
}

// In training, the statistics are the batch's own.
void expand_batch_norm(Builder& b) {
  if (!b.attributes.flag("training_mode")) {
    return require(b.node.outputs.size() == 1, "it has running statistics only in training mode");
  }
  Ints others(Builder::shape(b.in(0)).size());
  std::iota(others.begin(), others.end(), 0);
  if (others.size() > 1) others.erase(others.begin() + 1);
  const Statistics batch = statistics_over(b, others);
  Value* mean = b.op("Reshape", {batch.mean, b.ints({-1})});
  Value* variance = b.op("Reshape", {batch.variance, b.ints({-1})});
  const double momentum = b.attributes.real("momentum", 0.9F);
  const auto running = [&](Value* old, Value* current) {
    Value* kept = b.op("Mul", {old, b.scalar(momentum, old)});
    Value* added = b.op("Mul", {current, b.scalar(1 - momentum, current)});
    return b.op("Add", {kept, b.cast(added, old->fact.dtype)});
  };
  b.replace({b.op(b.node.type, {b.in(0), b.in(1), b.in(2), mean, variance},
                  {{"epsilon", epsilon_of(b.attributes)}}),
             running(b.in(3), mean), running(b.in(4), variance)});
}

void expand_mean_variance_norm(Builder& b) {
  const auto [mean, deviations, variance] =
      statistics_over(b, b.attributes.ints("axes", {0, 2, 3}));
  Value* epsilon = b.scalar(b.attributes.real("epsilon", 1e-9F), mean);
  Value* spread = b.op("Add", {b.op("Sqrt", {variance}), epsilon});
  b.replace(b.cast(b.op("Div", {deviations, spread}), b.in(0)->fact.dtype));
}

void infer_lp_norm(Inference& rule) {
  const int64_t order = rule.attributes.integer("p", 2);
  require(order == 1 || order == 2, "p cannot be ", order);
  infer_same_shape(rule);
  rule.axis(-1);
}

void lp_norm(Call& call) {
  const bool squares = call.attributes.integer("p", 2) == 2;
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    map_rows<T>(call.in(0), call.out(), only(call.axis(-1)), [&](auto x, auto y, int64_t) {
      // In units of the largest element, the sum neither overflows nor vanishes.
      double unit = 0;
      cancellable_for(std::ssize(x),
                      [&](int64_t i) { unit = std::max<double>(unit, std::abs(x[i])); });
      if (unit == 0 || std::isinf(unit)) unit = 1;
      double total = 0;
      cancellable_for(std::ssize(x), [&](int64_t i) {
        const double part = x[i] / unit;
        total += squares ? part * part : std::abs(part);
      });
      const double norm = total == 0 ? 1 : squares ? std::sqrt(total) : total;
      cancellable_for(std::ssize(x), [&](int64_t i) { y[i] = static_cast<T>(x[i] / unit / norm); });
    });
  });
}

void infer_lrn(Inference& rule) {
  require(rule.attributes.get<int64_t>("size") > 0, "its size must be positive");
  infer_same_shape(rule);
  expect_channels(rule);
}

void lrn(Call& call) {
  const int64_t size = call.attributes.get<int64_t>("size");
  const double alpha = call.attributes.real("alpha", 1e-4F) / static_cast<double>(size);
  const float beta = call.attributes.real("beta", 0.75F);
  const float bias = call.attributes.real("bias", 1);
  const int64_t channels = call.in(0).shape[1];
  const int64_t work = std::min(size, channels) + 8;
  const Rows from = Rows::reading(call.in(0), only(1));
  const Rows to = Rows::writing(call.out(), only(1));
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    parallel_for(
        call.out().count() / channels, work_of({call.out().count(), work}), [&](int64_t row, int) {
          const std::span<T> x = from.row<T>(row);
          const std::span<T> y = to.row<T>(row);
          cancellable_for(channels, [&](int64_t channel) {
            check_cancelled_before(work);
            const auto first = x.begin() + std::max<int64_t>(channel - (size - 1) / 2, 0);
            const auto end = x.begin() + std::min<int64_t>(channel + size / 2 + 1, channels);
            const double squares = std::inner_product(first, end, first, 0.0);
            y[channel] = x[channel] / std::pow(static_cast<T>(bias + alpha * squares), T{beta});
          });
        });
  });
  to.store();
}

const Operators registered{
    {.name = "GroupNormalization",
     .inputs = {3},
     .types = Floats,
     .flags = Widens,
     .infer = infer_group_norm,
     .kernel = group_norm},
    {.name = "MeanVarianceNormalization", .types = Floats, .expand = expand_mean_variance_norm},
    {.name = "LpNormalization",
     .types = Floats,
     .flags = Widens,
     .infer = infer_lp_norm,
     .kernel = lp_norm},
    {.name = "LRN", .types = Floats, .flags = Widens, .infer = infer_lrn, .kernel = lrn},
    {.name = "LayerNormalization",
     .inputs = {2, 3},
     .outputs = {1, 3},
     .types = Floats,
     .flags = Widens,
     .infer = infer_layer_norm,
     .kernel = layer_norm},
    {.name = "RMSNormalization",
     .inputs = {2},
     .types = Floats,
     .flags = Widens,
     .infer = infer_rms_norm,
     .kernel = rms_norm,
     .expand = expand_rms_norm},
    {.name = "InstanceNormalization",
     .inputs = {3},
     .types = Floats,
     .flags = Widens,
     .infer = infer_channels,
     .kernel = instance_norm},
    {.name = "BatchNormalization",
     .inputs = {5},
     .outputs = {1, 5},
     .types = Floats,
     .flags = Widens,
     .infer = infer_channels,
     .kernel = batch_norm,
     .expand = expand_batch_norm},
};

}  // namespace
}  // namespace graphkiln
