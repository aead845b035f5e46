// Softmax and the normalizations that work row by row.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/microkernels/rows.h"
#include "backends/cpu/registry.h"
#include "base/system/thread_pool.h"

namespace graphkiln::cpu {
namespace {

using RowFunction = void (*)(const float* x, float* y, int64_t length);

// An operator that maps each row along its `axis`.
bool bind_rows(Binder& binder, const char* kernel, RowFunction function) {
  const View x = binder.input(0);
  if (x.dtype != DType::Float32) return false;
  const auto axis =
      static_cast<int64_t>(normalize_axis(binder.attributes().integer("axis", -1), x.rank()));
  Ints order = x.order();
  std::erase(order, axis);
  order.push_back(axis);
  binder.emit({.kernel = kernel,
               .reads = {binder.dense_input(0, order)},
               .writes = {binder.output(0, order)},
               .overwritable = {0},
               .run = [function, length = x.shape[axis], count = x.count()](const Frame& frame) {
                 parallel_ranges(count / length, 2 * length + 64, [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin * length; i < end * length; i += length)
                     function(frame.at(0) + i, frame.at(1) + i, length);
                 });
               }});
  return true;
}

bool bind_softmax(Binder& binder) {
  return bind_rows(binder, "softmax", [](const float* x, float* y, int64_t length) {
    const auto& row = routines<RowRoutines>();
    row.scale(y, 1 / row.exponentiate(x, y, length), y, length);
  });
}

bool bind_log_softmax(Binder& binder) {
  return bind_rows(binder, "log-softmax", routines<RowRoutines>().log_softmax);
}

// In float64 the squares neither overflow nor vanish.
void to_unit_length(const float* x, float* y, int64_t length) {
  const double squares =
      std::transform_reduce(x, x + length, 0.0, std::plus(), [](double v) { return v * v; });
  const double factor = squares == 0 ? 1 : 1 / std::sqrt(squares);
  std::transform(x, x + length, y, [=](float v) { return static_cast<float>(v * factor); });
}

bool bind_lp_norm(Binder& binder) {
  return binder.attributes().integer("p", 2) == 2 && bind_rows(binder, "l2-norm", to_unit_length);
}

template <bool centre>
bool bind_norm(Binder& binder) {
  const View x = binder.input(0);
  if (x.dtype != DType::Float32 || binder.node().outputs.size() > 1) return false;
  const size_t axis = normalize_axis(binder.attributes().integer("axis", -1), x.rank());
  const Shape row_shape(x.shape.begin() + static_cast<int64_t>(axis), x.shape.end());
  const auto is_row = [&](size_t i) {
    return binder.in(i).dtype == x.dtype && binder.input(i).shape == row_shape;
  };
  if (!is_row(1) || (binder.has(2) && !is_row(2))) return false;
  binder.emit({.kernel = centre ? "layer-norm" : "rms-norm",
               .reads = {binder.dense_input(0), binder.dense_input(1),
                         binder.has(2) ? binder.dense_input(2) : View{}},
               .writes = {binder.output()},
               .overwritable = {0},
               .run = [length = count_of(row_shape), count = x.count(),
                       epsilon = binder.attributes().real("epsilon", 1e-5F)](const Frame& frame) {
                 const auto normalize = routines<RowRoutines>().normalize;
                 parallel_ranges(count / length, length + 64, [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin * length; i < end * length; i += length) {
                     normalize(frame.at(0) + i, frame.at(1), frame.at(2), epsilon, centre,
                               frame.at(3) + i, length);
                   }
                 });
               }});
  return true;
}

// Reductions and programs keep an image's layout, where a kernel on rows would have to transpose
// it.
Value* lower_instance_norm(Builder& b, const Match& m) {
  Value* x = m["x"];
  const size_t rank = x->fact.shape.value_or(Dims{}).size();
  // Broadcasting would not notice a wrong number of channels in a run.
  if (!is_float(x) || rank < 3 || !Builder::shape(x)[1].is_constant()) return nullptr;
  Ints spatial(rank - 2);
  std::iota(spatial.begin(), spatial.end(), 2);
  Ints column(rank - 1, 1);
  column[0] = -1;
  const auto mean_of = [&](Value* value) { return b.op("ReduceMean", {value, b.ints(spatial)}); };
  const auto per_channel = [&](std::string_view name) {
    return b.op("Reshape", {m[name], b.ints(column)});
  };
  Value* mean = mean_of(x);
  // Each use subtracts for itself, so that the difference is never stored.
  const auto centred = [&] { return b.op("Sub", {x, mean}); };
  Value* variance = mean_of(b.op("Pow", {centred(), b.scalar(2, x)}));
  Value* spread =
      b.op("Sqrt", {b.op("Add", {variance, b.scalar(b.attributes.real("epsilon", 1e-5F), x)})});
  return b.op("Add", {b.op("Mul", {centred(), b.op("Div", {per_channel("scale"), spread})}),
                      per_channel("bias")});
}

const Registration registered({
    .region_rules = {{"instance-norm",
                      {"InstanceNormalization(x, $scale, $bias)"},
                      lower_instance_norm}},
    .kernels = {{"Softmax", bind_softmax},
                {"LogSoftmax", bind_log_softmax},
                {"LpNormalization", bind_lp_norm},
                {"LayerNormalization", bind_norm<true>},
                {"RMSNormalization", bind_norm<false>}},
});

}  // namespace
}  // namespace graphkiln::cpu
