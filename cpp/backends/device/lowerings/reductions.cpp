// Reductions, softmaxes and other work along an axis.

#include <cmath>

#include "backends/device/lowering.h"
#include "base/tensor/convert.h"

namespace graphkiln::device {
namespace {

Ints reduced_axes(const Emitter& e) {
  const size_t rank = e.dims(0).size();
  const Tensor* listed = e.has(1) ? e.setting(1) : nullptr;
  if (e.has(1) && listed == nullptr) return axes_between(0, rank);
  std::set<int64_t> axes;
  for (const int64_t axis : listed != nullptr ? listed->to_ints() : Ints{}) {
    axes.insert(static_cast<int64_t>(normalize_axis(axis, rank)));
  }
  if (axes.empty() && !e.attributes.flag("noop_with_empty_axes")) return axes_between(0, rank);
  return {axes.begin(), axes.end()};
}

Array real(const Array& x) { return is(x.dtype, Floats) ? x : cast(x, DType::Float64); }

// An end of a type's range: what the largest or the smallest of nothing is.
Tensor limit(DType dtype, bool highest) {
  if (is(dtype, Floats)) return Tensor::scalar(highest ? INFINITY : -INFINITY);
  const uint64_t ones = dtype == DType::Bool ? 1 : UINT64_MAX >> (64 - bits_of(dtype));
  const uint64_t most = is(dtype, Signed) ? ones / 2 : ones;
  return Tensor::scalar(highest ? most : is(dtype, Signed) ? ~most : 0);
}

Array extreme(const char* name, const Array& x, const Ints& axes, bool highest_of_nothing) {
  if (x.count() > 0) return reduce(name, x, axes);
  const DType declared = is(x.dtype, Floats) ? x.dtype : x.emitter->fact(0).dtype;
  const Tensor end = converted(limit(declared, highest_of_nothing), x.dtype);
  return broadcast(x.emitter->constant(end), collapsed(x.shape, axes));
}

Array largest(const Array& x, const Ints& axes) { return extreme("Amax", x, axes, false); }
Array smallest(const Array& x, const Ints& axes) { return extreme("Amin", x, axes, true); }

Array log_sum_exp(const Array& input, const Ints& axes) {
  const Array x = real(input);
  const Array top = largest(x, axes);
  const Array shift = where(less(abs(top), like(x, INFINITY)), top, like(x, 0));
  return log(sum(exp(x - shift), axes)) + shift;
}

// Squares overflow or vanish long before their root does.
Array euclidean_norm(const Array& input, const Ints& axes) {
  const Array x = real(input);
  if (x.dtype == DType::Float64) return sqrt(sum(x * x, axes));
  const auto in_double = [&] { return euclidean_norm(cast(x, DType::Float64), axes); };
  const auto scaled = [&] {
    const Array top = largest(abs(x), axes);
    const Array unit = where(less(like(x, 0), top) * less(top, like(x, INFINITY)), top, like(x, 1));
    const Array ratios = map("Div", {x, unit});
    return sqrt(sum(ratios * ratios, axes)) * unit;
  };
  return x.emitter->either({in_double, scaled});
}

Array average(const Array& x, const Ints& axes) {
  if (!is(x.dtype, Floats)) unsupported("a device has no mean of ", x.dtype, " values");
  return mean(x, axes);
}

template <auto Reduce>
Lowering reduction(std::string_view name, bool precise = true) {
  return {name, [](Emitter& e) { e.give(Reduce(e.in(0), reduced_axes(e))); }, precise};
}

void find_position(Emitter& e, const char* name) {
  const size_t axis = e.axis(0);
  const bool last = e.attributes.flag("select_last_index");
  const Array x = last ? reversed(e.in(0), axis) : e.in(0);
  const Array y = e.temporary(DType::Int64, slice(x, axis, 0, 1).shape);
  e.call(name, {x, static_cast<int64_t>(axis), int64_t{1}}, {y});
  e.give(last ? like(y, static_cast<double>(x.shape[axis] - 1)) - y : y);
}

// An operator that works along one axis and keeps the shape.
Array along(const char* name, const Array& x, size_t axis) {
  const AxisSplit split(x.shape, axis);
  Shape shape{split.outer, split.length, split.inner};
  if (split.inner == 1) shape.pop_back();  // ATen has faster and more exact kernels for a last axis
  const Array y = x.emitter->temporary(x.dtype, shape);
  x.emitter->call(name, {dense(reshaped(x, shape)), int64_t{1}, {}}, {y});
  return reshaped(y, x.shape);
}

void softmax(Emitter& e) {
  const size_t axis = e.axis(-1);
  const Ints axes = axes_between(axis, axis + 1);
  const Array x = e.in(0);
  const auto spelt_out = [&] {
    const Array scores = wide(x);
    const Array powers = exp(scores - largest(scores, axes));
    return powers / sum(powers, axes);
  };
  e.give(e.either({[&] { return along("Softmax", x, axis); }, spelt_out}));
}

void log_softmax(Emitter& e) {
  const size_t axis = e.axis(-1);
  const Ints axes = axes_between(axis, axis + 1);
  const Array x = e.in(0);
  // Leaving the largest term out of the sum keeps the digits of a result near zero.
  const auto exactly = [&] {
    const Array shifted = x - largest(x, axes);
    const Array tops = cast(equal(shifted, like(x, 0)), x.dtype);
    return shifted - map("Log1p", {sum(exp(shifted) - tops, axes) + (sum(tops, axes) + -1.0)});
  };
  e.give(e.either({exactly, [&] { return along("LogSoftmax", x, axis); }}));
}

void cumulative_sum(Emitter& e) {
  const Tensor* given = e.setting(1);
  const size_t rank = e.dims(0).size();
  const size_t axis = normalize_axis(given != nullptr ? given->to_int() : 0, rank);
  const auto turned = [&](const Array& x) {
    return e.attributes.flag("reverse") ? reversed(x, axis) : x;
  };
  Array x = turned(e.in(0));
  if (e.attributes.flag("exclusive")) {
    Ints before(rank);
    Ints after(rank);
    before[axis] = 1;
    after[axis] = -1;
    x = padded(x, before, after, like(x, 0));
  }
  e.give(turned(along("Cumsum", x, axis)));
}

// A stable sort gives ties to the earlier element, which InfiniOps' Topk does not promise.
void top_k(Emitter& e) {
  const size_t axis = e.axis(-1);
  const Array x = e.in(0);
  const AxisSplit split(x.shape, axis);
  const Shape shape{split.outer, split.length, split.inner};
  const Array values = e.temporary(x.dtype, shape);
  const Array places = e.temporary(DType::Int64, shape);
  const int64_t descends = e.attributes.flag("largest", true) ? 1 : 0;
  e.call("Sort", {dense(reshaped(x, shape)), int64_t{1}, int64_t{1}, descends}, {values, places});
  const int64_t k = e.rehearsing() ? 1 : e.output_shape()[axis];
  e.give(slice(values, 1, 0, k));
  e.give(slice(places, 1, 0, k), 1);
}

using X = const Array&;
using Axes = const Ints&;

const Lowerings registered{
    reduction<sum>("ReduceSum", false),
    reduction<average>("ReduceMean", false),
    reduction<largest>("ReduceMax", false),
    reduction<smallest>("ReduceMin", false),
    reduction<log_sum_exp>("ReduceLogSumExp"),
    reduction<[](X x, Axes axes) { return sum(abs(x), axes); }>("ReduceL1"),
    reduction<[](X x, Axes axes) { return sum(x * x, axes); }>("ReduceSumSquare"),
    reduction<euclidean_norm>("ReduceL2"),
    reduction<[](X x, Axes axes) { return log(sum(real(x), axes)); }>("ReduceLogSum"),
    {"ArgMax", [](Emitter& e) { find_position(e, "Argmax"); }},
    {"ArgMin", [](Emitter& e) { find_position(e, "Argmin"); }},
    {"CumSum", cumulative_sum, true, 1},
    {"Softmax", softmax},
    {"LogSoftmax", log_softmax, true},
    {"TopK", top_k},
};

}  // namespace
}  // namespace graphkiln::device
