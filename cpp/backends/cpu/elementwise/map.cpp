// Element-wise float32 operators, as formulas over operands in any layout.

#include "backends/cpu/elementwise/map.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/registry.h"
#include "base/system/thread_pool.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kTaskElements = 4096;

// The result follows the layout of its first operand that is not broadcast, so that a channel-last
// region stays so.
Ints result_order(const std::vector<View>& operands) {
  for (const View& view : operands) {
    bool whole = true;
    for (size_t axis = 0; axis < view.rank(); ++axis)
      whole &= view.shape[axis] == 1 || view.strides[axis] != 0;
    if (whole) return view.order();
  }
  return {};
}

template <Opcode opcode>
Value* direct(Builder& b, const Match&) {
  return map(b, opcode, b.node.inputs);
}

Value* clip(Builder& b, Value* x, Value* low, Value* high) {
  if (x == nullptr || !is_float(x)) return nullptr;
  return map(b, Opcode::Clip,
             {x, low != nullptr ? low : b.scalar(-FLT_MAX, x),
              high != nullptr ? high : b.scalar(FLT_MAX, x)});
}

Value* attribute(Builder& b, std::string_view name, float fallback) {
  return b.constant(Tensor::scalar(b.attributes.real(name, fallback)));
}

Value* lower_clip(Builder& b, const Match& m) {
  for (const Value* bound : {m["low"], m["high"]}) {
    if (bound != nullptr && bound->fact.shape != Dims{}) return nullptr;
  }
  const auto is_number = [](const Value* bound) {
    return bound == nullptr || (bound->constant() && !std::isnan(bound->constant().to_double()));
  };
  if (is_number(m["low"]) && is_number(m["high"])) return clip(b, m["x"], m["low"], m["high"]);
  // The opcode Clip would pass over a bound that is NaN.
  const auto bound = [&](Value* given, float none) {
    return given ? given : b.scalar(none, m["x"]);
  };
  return map(b, Opcode::Min,
             {map(b, Opcode::Max, {m["x"], bound(m["low"], -FLT_MAX)}), bound(m["high"], FLT_MAX)});
}

// A formula would let the slope widen the input, which PRelu refuses.
Value* lower_prelu(Builder& b, const Match& m) {
  if (!m["slope"]->fact.shape) return nullptr;
  const Dims& slope = Builder::shape(m["slope"]);
  const Dims x = m["x"]->fact.shape.value_or(Dims{});
  const auto fits = [](const Dim& size, const Dim& full) { return size == 1 || size == full; };
  if (slope.size() > x.size() || !std::equal(slope.rbegin(), slope.rend(), x.rbegin(), fits))
    return nullptr;
  return map(b, Opcode::PRelu, b.node.inputs);
}

Value* lower_hard_sigmoid(Builder& b, const Match& m) {
  Value* line =
      map(b, Opcode::MulAdd, {m["x"], attribute(b, "alpha", 0.2F), attribute(b, "beta", 0.5F)});
  return clip(b, line, b.scalar(0, m["x"]), b.scalar(1, m["x"]));
}

Value* lower_rounding(Builder& b, const Match& m) {
  const DType narrow = m["narrow"]->fact.dtype;
  if (!is_float(b.node.output()) || (narrow != DType::Float16 && narrow != DType::BFloat16))
    return nullptr;
  return map(b, narrow == DType::Float16 ? Opcode::RoundToFloat16 : Opcode::RoundToBFloat16,
             {m["x"]});
}

Value* lower_gelu(Builder& b, const Match& m) {
  return map(b,
             b.attributes.text("approximate", "none") == "tanh" ? Opcode::TanhGelu : Opcode::Gelu,
             {m["x"]});
}

struct Map {
  static constexpr std::string_view kType = "graphkiln.Map";

  void infer(Inference& rule) const {
    check_formula(rule, 0);
    infer_broadcast(rule);
  }
  void bind(Binder& binder) const { emit_map(binder); }
};

const Registration registered(
    {.nodes = {lowered<Map>({1, kMany})},
     .node_rules = {
         {"add", {"Add(a, b)"}, direct<Opcode::Add>},
         {"sub", {"Sub(a, b)"}, direct<Opcode::Sub>},
         {"mul", {"Mul(a, b)"}, direct<Opcode::Mul>},
         {"div", {"Div(a, b)"}, direct<Opcode::Div>},
         {"min", {"Min(a, b)"}, direct<Opcode::Min>},
         {"max", {"Max(a, b)"}, direct<Opcode::Max>},
         {"prelu", {"PRelu(x, slope)"}, lower_prelu},
         {"neg", {"Neg(x)"}, direct<Opcode::Neg>},
         {"abs", {"Abs(x)"}, direct<Opcode::Abs>},
         {"sqrt", {"Sqrt(x)"}, direct<Opcode::Sqrt>},
         {"exp", {"Exp(x)"}, direct<Opcode::Exp>},
         {"log", {"Log(x)"}, direct<Opcode::Log>},
         {"sin", {"Sin(x)"}, direct<Opcode::Sin>},
         {"cos", {"Cos(x)"}, direct<Opcode::Cos>},
         {"softplus", {"Softplus(x)"}, direct<Opcode::Softplus>},
         {"mish",
          {"Mish(x)"},
          [](Builder& b, const Match& m) {
            return map(b, Opcode::Mul,
                       {m["x"], map(b, Opcode::Tanh, {map(b, Opcode::Softplus, {m["x"]})})});
          }},
         {"erf", {"Erf(x)"}, direct<Opcode::Erf>},
         {"tanh", {"Tanh(x)"}, direct<Opcode::Tanh>},
         {"sigmoid", {"Sigmoid(x)"}, direct<Opcode::Sigmoid>},
         {"hard-swish", {"HardSwish(x)"}, direct<Opcode::HardSwish>},
         {"gelu", {"Gelu(x)"}, lower_gelu},
         {"round-to-float16", {"Cast(narrow:Cast(x))"}, lower_rounding},
         {"clip", {"Clip(x, low?, high?)"}, lower_clip},
         {"hard-sigmoid", {"HardSigmoid(x)"}, lower_hard_sigmoid},
         {"relu",
          {"Relu(x)"},
          [](Builder& b, const Match& m) {
            return clip(b, m["x"], b.scalar(0, m["x"]), b.scalar(INFINITY, m["x"]));
          }},
         {"leaky-relu",
          {"LeakyRelu(x)"},
          [](Builder& b, const Match& m) {
            return map(b, Opcode::PRelu, {m["x"], attribute(b, "alpha", 0.01F)});
          }},
         {"reciprocal",
          {"Reciprocal(x)"},
          [](Builder& b, const Match& m) {
            return map(b, Opcode::Div, {b.scalar(1, m["x"]), m["x"]});
          }},
         {"square",
          {"Pow(x, 2)"},
          [](Builder& b, const Match& m) { return map(b, Opcode::Mul, {m["x"], m["x"]}); }},
         {"cube",
          {"Pow(x, 3)"},
          [](Builder& b, const Match& m) {
            return map(b, Opcode::Mul, {map(b, Opcode::Mul, {m["x"], m["x"]}), m["x"]});
          }},
     }});

}  // namespace

void emit_map(Binder& binder, const View& anchor) {
  Evaluator evaluator(formula_of(binder.attributes()));
  if (evaluator.empty()) return binder.set_output(0, anchor);
  const Shape shape = binder.output_shape();
  std::vector<View> sources;
  Launch launch{.kernel = "map"};
  for (const int64_t source : evaluator.operands()) {
    const View& view =
        sources.emplace_back(source == Term::kAnchor ? anchor : binder.input(source));
    launch.overwritable.push_back(launch.reads.size());
    launch.reads.push_back(view.with(view.broadcast(shape)));
  }
  const View result =
      launch.writes.emplace_back(binder.spaced_output(0, result_order(launch.reads)));
  const Ints order = result.order();

  // Along the innermost axis each operand must be contiguous or constant.
  const auto inner =
      std::find_if(order.rbegin(), order.rend(), [&](int64_t a) { return shape[a] != 1; });
  std::vector<Layout> layouts;
  for (size_t i = 0; i < sources.size(); ++i) {
    View& view = launch.reads[i];
    if (inner != order.rend() && view.strides[*inner] != 0 && view.strides[*inner] != 1) {
      Layout aligned = static_cast<const Layout&>(sources[i]);
      aligned.strides.insert(aligned.strides.begin(), shape.size() - aligned.rank(), 0);
      aligned.shape.insert(aligned.shape.begin(), shape.size() - aligned.rank(), 1);
      view = binder.dense(sources[i].with(aligned), order);
      view = view.with(view.broadcast(shape));
    }
    layouts.push_back(view.transposed(order));
  }
  layouts.push_back(result.transposed(order));
  coalesce(layouts, 2);

  launch.run = [evaluator = std::move(evaluator),
                layouts = std::move(layouts)](const Frame& frame) {
    const Layout& out = layouts.back();
    const size_t operands = layouts.size() - 1;
    const size_t outer = out.rank() - 2;
    const int64_t rows = out.shape[outer];
    const int64_t columns = out.shape.back();
    const int64_t task_columns = std::min(columns, kTaskElements);
    const int64_t task_rows = std::min(rows, kTaskElements / task_columns);
    const int64_t across = ceil_div(columns, task_columns);
    const int64_t per_plane = across * ceil_div(rows, task_rows);
    const int64_t count = out.count();
    parallel_for(count / (rows * columns) * per_plane, count, [&](int64_t task, int) {
      const int64_t row = task % per_plane / across * task_rows;
      const int64_t column = task % across * task_columns;
      const auto start = [&](size_t i) {
        const Layout& layout = layouts[i];
        return frame.at(i) + offset_of(layout, task / per_plane, outer) +
               row * layout.strides[outer] + column * layout.strides.back();
      };
      std::array<Strip, kMostOperands + 1> strips;
      for (size_t i = 0; i < operands; ++i)
        strips[i] = {start(i), layouts[i].strides[outer], layouts[i].strides.back() == 0};
      evaluator.run(strips.data(), start(operands), out.strides[outer],
                    std::min(task_rows, rows - row), std::min(task_columns, columns - column));
    });
  };
  binder.emit(std::move(launch));
}

}  // namespace graphkiln::cpu
