// Normalizations.

#include "backends/device/lowering.h"

namespace graphkiln::device {
namespace {

double epsilon(const Array& x) { return x.emitter->attributes.real("epsilon", 1e-5F); }

Array inverse_root(const Array& variance) {
  const Array x = variance + epsilon(variance);
  return x.emitter->can("Rsqrt", x.dtype) ? map("Rsqrt", {x}) : reciprocal(sqrt(x));
}

// A matrix whose rows have the axes from `axis` on.
Array rows_from(const Array& x, size_t axis) {
  const std::span shape = x.shape;
  return reshaped(x, {count_of(shape.first(axis)), count_of(shape.subspan(axis))});
}

// Each row over its root mean square, and times `scale` if there is one.
Array by_rms_operator(const Array& rows, const Array& scale) {
  Emitter& e = *rows.emitter;
  if (!e.can("RmsNorm", rows.dtype)) return {};
  const Array weights = broadcast(scale ? scale : like(rows, 1), {rows.shape[1]});
  Array y = e.temporary(rows.dtype, rows.shape);
  e.call("RmsNorm", {dense(rows), dense(weights), epsilon(rows)}, {y});
  return y;
}

Array over_rms(const Array& rows) { return rows * inverse_root(mean(rows * rows, {1})); }

// Each row with a mean of zero and a variance of one.
Array standardized(const Array& rows) {
  Emitter& e = *rows.emitter;
  const auto centred = [&] {
    const Array x = wide(rows);
    return x - mean(x, {1});
  };
  // In training, it standardizes each channel by itself.
  const auto by_batch_norm = [&] {
    const Array x = e.can("NativeBatchNorm", rows.dtype) ? rows : wide(rows);
    if (!e.can("NativeBatchNorm", x.dtype)) return Array{};
    const Shape shape{1, rows.shape[0], rows.shape[1]};
    const Array y = e.temporary(x.dtype, shape);
    e.call("NativeBatchNorm",
           {dense(reshaped(x, shape)), {}, {}, {}, {}, int64_t{1}, 0.0, epsilon(rows)},
           {y, e.temporary(y.dtype, {shape[1]}), e.temporary(y.dtype, {shape[1]})});
    return reshaped(y, rows.shape);
  };
  const auto by_rms = [&] {
    return e.can("RmsNorm", widened(rows.dtype)) ? by_rms_operator(centred(), {}) : Array{};
  };
  return e.fastest("standardize", {rows},
                   {by_batch_norm, by_rms, [&] { return over_rms(centred()); }});
}

// `x` times the second input, plus the third if there is one. They are reshaped to `shape`, if
// given.
void give_affine(Emitter& e, const Array& x, const Shape& shape = {}) {
  const auto parameter = [&](size_t input) {
    const Array numbers = cast(e.in(input), x.dtype);
    return shape.empty() ? numbers : reshaped(numbers, shape);
  };
  const Array scale = parameter(1);
  e.give(e.has(2) ? multiply_add(x, scale, parameter(2)) : x * scale);
}

// The shape of one number for each channel of `x`.
Shape channel_shape(const Array& x) {
  Shape shape(std::max<size_t>(x.rank(), 2) - 1, 1);
  if (x.rank() > 1) shape[0] = x.shape[1];
  return shape;
}

void layer_norm(Emitter& e) {
  const size_t axis = e.axis(-1);
  const Array x = e.in(0);
  const Array rows = rows_from(x, axis);
  if (e.node.outputs.size() == 1) return give_affine(e, reshaped(standardized(rows), x.shape));
  const Array precise = wide(rows);
  const Array centre = mean(precise, {1});
  const Array centred = precise - centre;
  const Array factor = inverse_root(mean(centred * centred, {1}));
  give_affine(e, reshaped(centred * factor, x.shape));
  e.give(centre, 1);
  e.give(factor, 2);
}

void rms_norm(Emitter& e) {
  const size_t axis = e.axis(-1);
  const Array x = e.in(0);
  const Array scale = e.in(1);
  const Array rows = rows_from(x, axis);
  const auto in_one = [&] {
    if (scale.dtype != x.dtype ||
        !std::ranges::equal(scale.shape, std::span(x.shape).subspan(axis)))
      return Array{};
    return by_rms_operator(rows, reshaped(scale, {rows.shape[1]}));
  };
  const auto spelt_out = [&] {
    const Array y = reshaped(over_rms(wide(rows)), x.shape);
    return y * cast(scale, y.dtype);
  };
  e.give(e.fastest("rms norm", {rows}, {in_one, spelt_out}));
}

void group_norm(Emitter& e) {
  e.dims(0);
  const Array x = e.in(0);
  const int64_t rows = x.shape[0] * e.attributes.integer("num_groups", channel_shape(x)[0]);
  const Array y = standardized(reshaped(x, {rows, x.count() / std::max<int64_t>(rows, 1)}));
  give_affine(e, reshaped(y, x.shape), channel_shape(x));
}

void batch_norm(Emitter& e) {
  const Array x = e.in(0);
  const auto per_channel = [&](size_t input) {
    return reshaped(cast(e.in(input), x.dtype), channel_shape(x));
  };
  const Array factor = inverse_root(per_channel(4)) * per_channel(1);
  const Array centred = x - per_channel(3);
  e.give(multiply_add(centred, factor, per_channel(2)));
}

const Lowerings registered{
    {"LayerNormalization", layer_norm},       {"RMSNormalization", rms_norm},
    {"GroupNormalization", group_norm},       {"InstanceNormalization", group_norm},
    {"BatchNormalization", batch_norm, true},
};

}  // namespace
}  // namespace graphkiln::device
