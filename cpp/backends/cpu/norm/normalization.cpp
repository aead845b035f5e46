// Softmax and the normalizations that work row by row.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "backends/cpu/microkernels/rows.h"
#include "backends/cpu/registry.h"
#include "base/system/thread_pool.h"

namespace graphkiln::cpu {
namespace {

using RowFunction = std::function<void(const float* x, float* y, int64_t length)>;

// A short row that ends inside a vector is better not written in place: the first load of the next
// row would wait for that store.
std::vector<size_t> overwritable_rows(int64_t length) {
  constexpr int64_t kWidestVector = 16, kShortRow = 256;
  if (length < kShortRow && length % kWidestVector != 0) return {};
  return {0};
}

// An operator that maps each row along its `axis`.
bool bind_rows(Binder& binder, const char* kernel, const RowFunction& function,
               bool always_in_place = true) {
  const View x = binder.input(0);
  if (x.dtype != DType::Float32) return false;
  const auto axis =
      static_cast<int64_t>(normalize_axis(binder.attributes().integer("axis", -1), x.rank()));
  Ints order = x.order();
  std::erase(order, axis);
  order.push_back(axis);
  binder.emit(
      {.kernel = kernel,
       .reads = {binder.dense_input(0, order)},
       .writes = {binder.output(0, order)},
       .overwritable = always_in_place ? std::vector<size_t>{0} : overwritable_rows(x.shape[axis]),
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
               .overwritable = overwritable_rows(count_of(row_shape)),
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

// x / clip(‖x‖, floor, ceiling) along `axis`, as in PyTorch's `normalize`.
struct DivideByNorm {
  static constexpr std::string_view kType = "graphkiln.DivideByNorm";

  int64_t axis;
  float floor, ceiling;

  void parameters(Parameters p) {
    p("axis", axis);
    p("floor", floor);
    p("ceiling", ceiling);
  }
  void infer(Inference& rule) const {
    expect_float(rule, 0);
    normalize_axis(axis, rule.rank(0));
    rule.set_shape(rule.shape(0));
  }
  void bind(Binder& binder) const {
    const auto divide = [*this](const float* x, float* y, int64_t length) {
      routines<RowRoutines>().divide_by_norm(x, floor, ceiling, y, length);
    };
    bind_rows(binder, "divide-by-norm", divide, false);
  }
};

Value* lower_division(Builder& b, const Match& m) {
  Value* x = m["x"];
  if (!is_float(x) || !m.has_ranks() || !m.is_closed() || m["bound"] != nullptr ||
      b.node.output()->fact.shape != x->fact.shape ||
      (m["shape"] != nullptr && m["shape"]->fact.elements != x->fact.shape))
    return nullptr;
  const Ints axes = m["axes"]->constant().to_ints();
  const auto floor = static_cast<float>(m["floor"] != nullptr ? m.number("floor") : 0);
  if (axes.size() != 1 || !m.node("norm").attributes.flag("keepdims", true) || std::isnan(floor))
    return nullptr;
  // Clip's default bound is the largest finite number.
  const float ceiling = m["clipped"] != nullptr ? FLT_MAX : INFINITY;
  return build_node(b, DivideByNorm{axes[0], floor, ceiling}, {x})[0];
}

std::vector<std::string> division_patterns() {
  std::vector<std::string> patterns;
  for (const char* norm :
       {"norm:ReduceL2(x, $axes)", "clipped:Clip(norm:ReduceL2(x, $axes), #floor, bound?)",
        "Max(norm:ReduceL2(x, $axes), #floor)"}) {
    patterns.push_back(cat("Div(x, ", norm, ")"));
    patterns.push_back(cat("Div(x, Expand(", norm, ", shape))"));
  }
  return patterns;
}

const Registration registered({
    .nodes = {lowered<DivideByNorm>({1})},
    .region_rules = {{"divide-by-norm", division_patterns(), lower_division}},
    .kernels = {{"Softmax", bind_softmax},
                {"LogSoftmax", bind_log_softmax},
                {"LpNormalization", bind_lp_norm},
                {"LayerNormalization", bind_norm<true>},
                {"RMSNormalization", bind_norm<false>}},
});

}  // namespace
}  // namespace graphkiln::cpu
