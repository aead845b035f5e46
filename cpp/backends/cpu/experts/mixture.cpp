// MoE and QMoE as a routing step, grouped products and element-wise operators.

#include <bit>
#include <cmath>

#include "backends/cpu/experts/grouped_matmul.h"
#include "backends/cpu/gemm/rounding.h"
#include "base/tensor/convert.h"
#include "ops/contrib/experts.h"
#include "ops/support/builder_helpers.h"
#include "ops/support/operands.h"

namespace graphkiln::cpu {
namespace {

using namespace helpers;

// From the scores, and perhaps the router's weights, to the chosen experts and their shares.
struct Route {
  static constexpr std::string_view kType = "graphkiln.Route";
  Routing routing;
  int64_t experts = 0;

  void parameters(Parameters p) {
    p("k", routing.k);
    p("normalizes", routing.normalizes);
    p("experts", experts);
  }

  void infer(Inference& rule) const {
    require(routing.k > 0 && routing.k <= experts, "it cannot choose ", routing.k, " of ", experts,
            " experts");
    rule.set_type(0, DType::Int64);
    expect_float(rule, 0);
    if (rule.has(1)) expect_float(rule, 1);
    const Dim tokens = rule.shape(0, 2)[0];
    for (const size_t i : {0, 1}) {
      expect_shape(rule, i, {tokens, experts});
      rule.set_shape(i, {tokens, routing.k});
    }
  }

  void bind(Binder& binder) const {
    const View scores = binder.dense_input(0);
    const bool weighted = binder.has(1);
    binder.emit({.kernel = "route",
                 .reads = {scores, weighted ? binder.dense_input(1) : View{}},
                 .writes = {binder.output(0), binder.output(1)},
                 .run = [*this, weighted, tokens = scores.shape[0]](const Frame& frame) {
                   routing.choose(tokens, experts, frame.at(0), weighted ? frame.at(1) : nullptr,
                                  frame.at<int64_t>(2), frame.at(3));
                 }});
  }
};

// The layout of `count` columns of a tensor that is by expert and column.
Layout picked(const Tensor& tensor, Experts::Columns columns, int64_t count) {
  Layout layout = tensor.layout();
  layout.shape[1] = count;
  layout.offset = columns.first * layout.strides[1];
  layout.strides[1] *= columns.step;
  return layout;
}

// Fused weights are packed apart, so that the activation reads whole rows.
Value* project(Builder& b, const Experts& e, const Experts::Projection& p, Experts::Columns columns,
               int64_t count, Value* x, Value* chosen) {
  const auto input = [&](size_t i) { return b.in(i) != nullptr ? b.in(i)->constant() : Tensor{}; };
  const auto floats = [&](const Tensor& all) {
    return all ? converted(all.gathered(picked(all, columns, count)), DType::Float32) : all;
  };
  const Tensor weights = input(p.weights);
  Layout layout = picked(weights, columns, count).transposed({0, 2, 1});
  layout.shape[1] *= p.per_element();
  const int64_t depth = layout.shape[1];
  GroupedMatMul node{layout.shape[0], {{depth, count}}};
  Packing& packing = node.weights;
  Tensor panels;
  if (p.bits == 0) {
    panels = pack_floats(converted(weights, DType::Float32), layout, precision_of(b.node),
                         packing.operands);
  } else {
    const Shape shape = input(p.scales).shape;
    const Tensor scales = floats(input(p.scales));
    Tensor zeros = expert_zero_points(input(p.zeros), shape, p.bits);
    if (zeros) zeros = floats(zeros.reshaped(shape));
    const auto whole = static_cast<int64_t>(std::bit_ceil<uint64_t>(depth));
    packing.block = shape.size() == 3 ? e.block : std::max<int64_t>(whole, 16);
    packing.operands = p.bits == 8 ? Operands::F32xQ8 : Operands::F32xQ4;
    packing.symmetric = !zeros;
    packing.narrow_scales = is_exact_in(DType::Float16, scales);
    const PanelSource source{.data = weights.data,
                             .bits = p.bits,
                             .scales = scales.as<float>(),
                             .zeros = static_cast<float*>(zeros.data)};
    panels = packed(packing.panels(), source, layout, 1);
    // As in ONNX Runtime, the level has no effect on weights with one scale for each column.
    allow_byte_rows(packing, precision_of(b.node),
                    b.attributes.integer("accuracy_level", 0) == 4 && shape.size() == 3);
  }
  Value* bias = input(p.bias) ? b.constant(floats(input(p.bias))) : nullptr;
  return build_node(b, node, {left_operand(b, x, packing), b.constant(panels), chosen, bias})[0];
}

Value* activate(Builder& b, const Experts& e, Value* x, Value* up) {
  using enum Experts::Activation;
  if (e.activation == SwiGLU && e.limit != INFINITY) {
    x = b.op("Clip", {x, nullptr, b.scalar(e.limit, x)});
    up = b.op("Clip", {up, b.scalar(-e.limit, x), b.scalar(e.limit, x)});
  }
  if (e.activation == SwiGLU && e.beta != 0) up = b.op("Add", {up, b.scalar(e.beta, x)});
  if (e.activation == SwiGLU || e.activation == Silu)
    x = b.op("Swish", {x}, {{"alpha", e.activation == SwiGLU ? e.alpha : 1.0F}});
  if (e.activation == GeGLU || e.activation == Gelu)
    x = b.op("Gelu", {x}, {{"approximate", std::string("tanh")}});
  if (e.activation == Relu || e.activation == Relu2) x = b.op("Relu", {x});
  if (e.activation == Relu2) x = b.op("Mul", {x, x});
  return up != nullptr ? b.op("Mul", {x, up}) : x;
}

bool can_pack(const Builder& b, const Experts::Projection& p) {
  for (const size_t input : {p.weights, p.bias, p.scales, p.zeros}) {
    if (b.in(input) != nullptr &&
        (!b.in(input)->constant() || b.in(input)->constant().count() == 0))
      return false;
  }
  const Shape& shape = b.in(p.weights)->constant().shape;
  return p.bits == 0 || shape.back() * p.per_element() % 8 == 0;
}

Value* lower(Builder& b, const Match&) {
  const Experts e(b.node);
  const DType dtype = b.in(0)->fact.dtype;
  // Of constant weights, the shape rule has checked all the sizes.
  if (!is(dtype, Floats) || dtype == DType::Float64 || !can_pack(b, e.down) ||
      !can_pack(b, e.gate) || (e.has_up && !can_pack(b, e.up))) {
    return nullptr;
  }
  const Shape shape = b.in(e.down.weights)->constant().shape;
  const int64_t width = shape[2] * e.down.per_element();
  const auto input = [&](size_t i) {
    return b.in(i) != nullptr ? b.cast(b.in(i), DType::Float32) : nullptr;
  };
  const Values routes =
      build_node(b, Route{e.routing, shape[0]}, {input(1), input(e.router_weights)}, {}, 2);
  Value* x = b.op("Flatten", {input(0)}, {{"axis", int64_t{-1}}});
  Value* gate = project(b, e, e.gate, e.gate_columns(), width, x, routes[0]);
  Value* up = e.has_up ? project(b, e, e.up, e.up_columns(width), width, x, routes[0]) : nullptr;
  Value* y = project(b, e, e.down, {0, 1}, shape[1], activate(b, e, gate, up), routes[0]);
  y = b.op("ReduceSum", {b.op("Mul", {y, unsqueeze(b, routes[1], {2})}), b.ints({1})});
  return b.cast(reshape(b, y, {b.op("Shape", {b.in(0)})}), dtype);
}

// A pattern that names so many inputs, any of which may be left out.
std::string any_inputs(std::string_view type, int count) {
  std::string text = cat(type, "(x");
  for (int i = 1; i < count; ++i) text += cat(", x", i, "?");
  return text + ")";
}

const Registration registered({
    .nodes = {lowered<Route>({1, 2}, {2})},
    .node_rules = {{"mixture-of-experts",
                    {any_inputs("com.microsoft.MoE", 8), any_inputs("com.microsoft.QMoE", 21)},
                    lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
