// Element-wise float32 operators, as programs over operands in any layout.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "backends/cpu/elementwise/fusion.h"
#include "ops/math/activations.h"
#include "ops/support/broadcast.h"
#include "optimizer/engine/options.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kTaskElements = 4096;

struct ElementwiseNode {
  static constexpr std::string_view kType = "graphkiln.Elementwise";

  void infer(Inference& rule) const {
    check_program(rule, 0);
    infer_broadcast(rule);
  }
  void bind(Binder& binder) const { emit_program(binder); }
};

// Builds a node of one instruction. Null if there is none, or not for these operands.
Value* compute(Builder& b, std::string_view op, Values operands) {
  const auto fits = [](const Value* value) { return value != nullptr && is_float(value); };
  if (opcode_of(op) < 0 || !std::ranges::all_of(operands, fits)) return nullptr;
  Instruction instruction{op};
  std::iota(instruction.sources.begin(), instruction.sources.begin() + operands.size(), 0);
  Attributes attributes;
  set_program(attributes, {instruction});
  return build_node(b, ElementwiseNode{}, std::move(operands), std::move(attributes))[0];
}

Value* number(Builder& b, double value) {
  return b.constant(Tensor::scalar(static_cast<float>(value)));
}

// An expression in the node's first input. Fusion joins its instructions.
Value* compute(Builder& b, const Expression& expression) {
  if (!is_float(b.in(0))) return nullptr;
  return expression.evaluate<Value*>(b.in(0), [&](const auto& step, Values operands) {
    for (const double value : step.numbers) operands.push_back(number(b, value));
    return step.op == "Constant" ? operands[0] : compute(b, step.op, std::move(operands));
  });
}

template <auto Function>
Value* lower_as(Builder& b, const Match&) {
  return compute(b, Function(Expression::input()));
}

Value* lower_directly(Builder& b, const Match&) { return compute(b, b.node.type, b.node.inputs); }

Value* lower_activation(Builder& b, const Match&) {
  return compute(b, expression_of(b.node.type, b.attributes));
}

Value* lower_clip(Builder& b, const Match& m) {
  Value* low = m["low"] != nullptr ? m["low"] : number(b, -FLT_MAX);
  Value* high = m["high"] != nullptr ? m["high"] : number(b, FLT_MAX);
  if (low->fact.shape != Dims{} || high->fact.shape != Dims{}) return nullptr;
  const auto is_number = [](const Value* bound) {
    return bound->constant() && !std::isnan(bound->constant().to_double());
  };
  // The instruction Clip would pass over a bound that is NaN.
  if (is_number(low) && is_number(high)) return compute(b, "Clip", {m["x"], low, high});
  return compute(b, "Min", {compute(b, "Max", {m["x"], low}), high});
}

// A program would let the slope widen the input, which PRelu refuses.
Value* lower_prelu(Builder& b, const Match& m) {
  if (!m["slope"]->fact.shape) return nullptr;
  const Dims& slope = Builder::shape(m["slope"]);
  const Dims x = m["x"]->fact.shape.value_or(Dims{});
  const auto fits = [](const Dim& size, const Dim& full) { return size == 1 || size == full; };
  if (slope.size() > x.size() || !std::equal(slope.rbegin(), slope.rend(), x.rbegin(), fits))
    return nullptr;
  return lower_directly(b, m);
}

Value* lower_rounding(Builder& b, const Match& m) {
  const DType narrow = m["narrow"]->fact.dtype;
  if (!is_float(b.node.output()) || (narrow != DType::Float16 && narrow != DType::BFloat16))
    return nullptr;
  return compute(b, narrow == DType::Float16 ? "RoundToFloat16" : "RoundToBFloat16", {m["x"]});
}

Value* lower_where(Builder& b, const Match& m) {
  const std::string& test = m.node("test").type;
  const std::string op = test.starts_with("Greater") ? "Less" + test.substr(7) : test;
  return compute(b, "Where", {compute(b, op, {m["a"], m["b"]}), m["x"], m["y"]});
}

// A rule is named after its operator: "hard-swish" for HardSwish.
Rule rule_for(std::string_view op, std::string_view operands, decltype(Rule::replace) replace) {
  std::string name;
  for (const char c : op)
    name += c >= 'A' && c <= 'Z' ? std::string{'-', char(c + 'a' - 'A')} : std::string{c};
  return {*rule_names().emplace(name, 1).first, {cat(op, operands)}, replace};
}

std::vector<Rule> rules() {
  std::vector<Rule> all{
      {"prelu", {"PRelu(x, slope)"}, lower_prelu},
      {"round-to-float16", {"Cast(narrow:Cast(x))"}, lower_rounding},
      {"clip", {"Clip(x, low?, high?)"}, lower_clip},
      {"relu", {"Relu(x)"}, lower_as<primitives::relu<Expression>>},
      {"reciprocal", {"Reciprocal(x)"}, lower_as<[](auto x) { return 1 / x; }>},
      {"square", {"Pow(x, 2)"}, lower_as<[](auto x) { return x * x; }>, 1},
      {"cube", {"Pow(x, 3)"}, lower_as<[](auto x) { return x * x * x; }>, 1},
  };
  for (const char* test :
       {"Equal(a, b)", "Less(a, b)", "LessOrEqual(a, b)", "Greater(b, a)", "GreaterOrEqual(b, a)"})
    all.push_back({"where", {cat("Where(test:", test, ", x, y)")}, lower_where});
  for (const char* op : {"Add", "Sub", "Mul", "Div", "Min", "Max", "Pow"})
    all.push_back(rule_for(op, "(a, b)", lower_directly));
  for (const char* op : {"Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Expm1",
                         "Log", "Log1p", "Sin", "Cos", "Asin", "Acos", "Erf", "Tanh", "Sigmoid"})
    all.push_back(rule_for(op, "(x)", lower_directly));
  for (const Activation& activation : activations())
    all.push_back(rule_for(activation.op.name, "(x)", lower_activation));
  return all;
}

const Registration registered({.nodes = {lowered<ElementwiseNode>({1, kMany})},
                               .node_rules = rules()});

}  // namespace

void emit_program(Binder& binder, const View& anchor) {
  Evaluator evaluator(program_of(binder.attributes()));
  if (evaluator.empty()) return binder.set_output(0, anchor);
  Launch launch = binder.elementwise("elementwise", evaluator.operands(), true, anchor);
  const View& result = launch.writes[0];
  const Ints order = result.order();
  std::vector<Layout> layouts;
  for (const View& view : launch.reads) {
    launch.overwritable.push_back(layouts.size());
    layouts.push_back(view.broadcast(result.shape).transposed(order));
  }
  layouts.push_back(result.transposed(order));
  coalesce(layouts, 2);

  launch.run = [evaluator = std::move(evaluator),
                layouts = std::move(layouts)](const Frame& frame) {
    const size_t out = layouts.size() - 1;
    for_each_tile(layouts[out].shape, kTaskElements, 1, [&](const Tile& tile) {
      const auto start = [&](size_t i) { return frame.at(i) + tile.offset_in(layouts[i]); };
      const auto row_stride = [&](size_t i) { return layouts[i].strides.rbegin()[1]; };
      std::array<Strip, kMostOperands + 1> strips;
      for (size_t i = 0; i < out; ++i)
        strips[i] = {start(i), row_stride(i), layouts[i].strides.back() == 0};
      evaluator.run(strips.data(), start(out), row_stride(out), tile.rows, tile.columns);
    });
  };
  binder.emit(std::move(launch));
}

}  // namespace graphkiln::cpu
