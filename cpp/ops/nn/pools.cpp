// Pools over a sliding window, and over whole planes.

#include <cmath>
#include <limits>
#include <numeric>

#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/nn/sweep.h"
#include "ops/support/operands.h"

namespace graphkiln {
namespace {

constexpr int64_t kTileWidth = 2048;

void infer_pool(Inference& rule) {
  rule.set_type(1, DType::Int64);
  const std::span<const Dim> input = image_shape(rule);
  const auto axes = slide_pool(rule.attributes, input.subspan(2));
  for (const size_t output : {0, 1})
    rule.set_shape(output, windowed_shape(input[0], input[1], axes));
}

// Folds each window by `add(total, value)`, and then stores `finish(total, position)`.
template <class T>
void fold_windows(Call& call, const Sweep& sweep, T start, auto add, auto finish) {
  const Shape& shape = call.in(0).shape;
  const auto body = [&](int64_t plane, const Sweep::Tile& tile) {
    const T* x = call.in(0).as<T>() + plane * sweep.inputs;
    T* y = call.out().as<T>() + plane * sweep.outputs;
    std::fill(y + tile.begin, y + tile.end, start);
    for (const auto& [tap, output, input, count] : tile.runs) {
      for (int64_t i = 0; i < count; ++i)
        y[output + i] = add(y[output + i], x[input + i * sweep.step]);
    }
    for (int64_t i = tile.begin; i < tile.end; ++i) y[i] = finish(y[i], i);
  };
  sweep.for_each_tile(shape[0] * shape[1], kTileWidth, 1, 1, body);
}

int64_t column_major(int64_t position, const std::vector<WindowAxis>& axes) {
  int64_t result = 0;
  for (size_t axis = axes.size(); axis-- > 0; position /= axes[axis].input) {
    result = result * axes[axis].input + position % axes[axis].input;
  }
  return result;
}

// Finds the first input that equals each maximum. A window of nothing but padding gets -1.
template <class T>
void locate_maxima(Call& call, const Sweep& sweep) {
  const Shape& shape = call.in(0).shape;
  const bool by_columns = call.attributes.flag("storage_order");
  const auto body = [&](int64_t plane, const Sweep::Tile& tile) {
    const T* x = call.in(0).as<T>() + plane * sweep.inputs;
    const T* y = call.out().as<T>() + plane * sweep.outputs;
    int64_t* found = call.out(1).as<int64_t>() + plane * sweep.outputs;
    std::fill(found + tile.begin, found + tile.end, -1);
    for (const auto& [tap, output, input, count] : tile.runs) {
      for (int64_t o = output, i = input; o < output + count; ++o, i += sweep.step) {
        if (found[o] >= 0 || (x[i] != y[o] && !std::isnan(x[i]))) continue;
        found[o] = plane * sweep.inputs + (by_columns ? column_major(i, sweep.axes) : i);
      }
    }
  };
  sweep.for_each_tile(shape[0] * shape[1], kTileWidth, 1, 1, body);
}

void max_pool(Call& call) {
  const Sweep sweep(pool_axes(call.attributes, call.in(0).shape));
  dispatch<float, double, int64_t>(call.in(0).dtype, [&]<class T>() {
    using Limits = std::numeric_limits<T>;
    fold_windows<T>(
        call, sweep, Limits::has_infinity ? -Limits::infinity() : Limits::lowest(),
        [](T most, T x) { return std::isnan(x) ? x : std::max(most, x); },
        [](T most, int64_t) { return most; });
    if (call.output_count() > 1) locate_maxima<T>(call, sweep);
  });
}

void average_pool(Call& call) {
  const Sweep sweep(pool_axes(call.attributes, call.in(0).shape));
  const auto sizes = window_sizes(sweep.axes, call.attributes.flag("count_include_pad"));
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    fold_windows<T>(call, sweep, 0, std::plus<T>(),
                    [&](T sum, int64_t i) { return sum / std::max<T>(sizes[i], 1); });
  });
}

// The attribute was a float in the first opset.
double power_of(const Attributes& attributes) {
  const auto* real = std::get_if<float>(attributes.find("p"));
  const double p = real != nullptr ? *real : static_cast<double>(attributes.integer("p", 2));
  require(p > 0, "its p must be positive, but is ", p);
  return p;
}

void lp_pool(Call& call) {
  const Sweep sweep(pool_axes(call.attributes, call.in(0).shape));
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    const auto p = static_cast<T>(power_of(call.attributes));
    fold_windows<T>(
        call, sweep, 0,
        [p](T sum, T x) { return sum + (p == 2 ? x * x : std::pow(std::abs(x), p)); },
        [p](T sum, int64_t) { return std::pow(sum, 1 / p); });
  });
}

Value* reduce_planes(Builder& b, std::string reduction, Value* x) {
  if (!x->fact.shape) {
    Value* rank = b.op("Size", {b.op("Shape", {x})});
    Value* two = b.constant(Tensor::scalar(int64_t{2}));
    Value* axes = b.op("Range", {two, rank, b.constant(Tensor::scalar(int64_t{1}))});
    return b.op(std::move(reduction), {x, axes}, {{"noop_with_empty_axes", int64_t{1}}});
  }
  const Dims& shape = *x->fact.shape;
  require(shape.size() >= 2, "its input has shape ", shape, ", but needs a batch and channels");
  Ints axes(shape.size() - 2);
  std::iota(axes.begin(), axes.end(), 2);
  return axes.empty() ? x : b.op(std::move(reduction), {x, b.ints(axes)});
}

void expand_global_lp_pool(Builder& b) {
  const double p = power_of(b.attributes);
  // Powers overflow the narrow types long before their root does.
  const DType dtype = b.in(0)->fact.dtype;
  Value* x = b.cast(b.in(0), widened(dtype));
  Value* sums = reduce_planes(b, "ReduceSum", b.op("Pow", {b.op("Abs", {x}), b.scalar(p, x)}));
  b.replace(b.cast(b.op("Pow", {sums, b.scalar(1 / p, x)}), dtype));
}

const Operators registered{
    {.name = "MaxPool",
     .outputs = {1, 2},
     .types = Numbers,
     .flags = Widens,
     .infer = infer_pool,
     .kernel = max_pool},
    {.name = "AveragePool",
     .types = Floats,
     .flags = Widens,
     .infer = infer_pool,
     .kernel = average_pool},
    {.name = "LpPool", .types = Floats, .flags = Widens, .infer = infer_pool, .kernel = lp_pool},
    {.name = "GlobalAveragePool",
     .types = Floats,
     .expand = [](Builder& b) { b.replace(reduce_planes(b, "ReduceMean", b.in(0))); }},
    {.name = "GlobalMaxPool",
     .types = Floats,
     .expand = [](Builder& b) { b.replace(reduce_planes(b, "ReduceMax", b.in(0))); }},
    {.name = "GlobalLpPool", .types = Floats, .expand = expand_global_lp_pool},
};

}  // namespace
}  // namespace graphkiln
