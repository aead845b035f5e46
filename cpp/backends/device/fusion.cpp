#include "backends/device/fusion.h"

#include <algorithm>

#include "backends/device/squares.h"
#include "backends/device/weights.h"
#include "base/tensor/convert.h"
#include "ops/attention/dot_product.h"
#include "ops/core/inference.h"
#include "ops/math/matrices.h"
#include "optimizer/fusion/attention.h"
#include "optimizer/fusion/rotary.h"
#include "optimizer/simplify.h"

namespace graphkiln::device {
namespace {

using namespace helpers;

constexpr int kMostSteps = 8;

// Half number `side` of rows whose width is a constant.
Value* half_of(Builder& b, Value* x, int64_t side) {
  const int64_t half = Builder::shape(x).back().value() / 2;
  return slice(b, x, -1, side * half, (side + 1) * half);
}

void infer_addmm(Inference& rule) {
  rule.expect_same_types(0, 1);
  rule.expect_same_types(0, 2);
  const Dims& term = rule.shape(2);
  rule.shape(1, 2);
  infer_product_shape(rule);
  if (rule.out().shape) rule.set_shape(broadcast(*rule.out().shape, term));
}

void infer_rotate(Inference& rule) {
  const Dims& x = rule.shape(0);
  require(!x.empty() && x.back().is_constant() && x.back().value() % 2 == 0, "it has no pairs");
  for (const size_t table : {1, 2})
    require(rule.rank(table) > 0 && rule.shape(table).back() == x.back(), "a table does not fit");
  infer_broadcast(rule);
}

void decompose_rotate(Builder& b) {
  const auto term = [&](int64_t side) {
    Value* half = half_of(b, b.in(0), side);
    return b.op("Mul", {concat(b, {half, half}, -1), b.in(1 + side)});
  };
  b.replace(b.op("Add", {term(0), term(1)}));
}

Value* spelt_silu(Builder& b) { return b.op("Mul", {b.in(0), b.op("Sigmoid", {b.in(0)})}); }

const Operators registered{
    {.name = kAddmm,
     .inputs = {3},
     .types = Floats,
     .infer = infer_addmm,
     .decompose =
         [](Builder& b) { b.replace(plus(b, b.op("MatMul", {b.in(0), b.in(1)}), b.in(2))); }},
    {.name = kSilu,
     .types = Floats,
     .infer = infer_same_shape,
     .decompose = [](Builder& b) { b.replace(spelt_silu(b)); }},
    {.name = kSwiglu,
     .inputs = {2},
     .types = Floats,
     .infer = infer_broadcast,
     .decompose = [](Builder& b) { b.replace(b.op("Mul", {spelt_silu(b), b.in(1)})); }},
    {.name = kRotate,
     .inputs = {3},
     .types = Floats,
     .infer = infer_rotate,
     .decompose = decompose_rotate},
};

Value* fuse_addmm(Builder& b, const Match& m) {
  if (!m.is_closed() || !m.has_ranks() || !is(m["a"]->fact.dtype, Floats) || rank_of(m["a"]) < 2 ||
      rank_of(m["w"]) != 2) {
    return nullptr;
  }
  Value* result = b.op(std::string(kAddmm), {m["a"], m["w"], m["term"]});
  result->producer->origin = m.node("product").origin;
  return result;
}

Value* fuse_silu(Builder& b, const Match& m) {
  if (!m.is_closed()) return nullptr;
  return m["up"] != nullptr ? b.op(std::string(kSwiglu), {m["x"], m["up"]})
                            : b.op(std::string(kSilu), {m["x"]});
}

// Whether each row is one half twice, as in transformers' tables of angles.
bool repeats_its_half(const Value* x, int steps = kMostSteps) {
  const Node* node = x->producer;
  if (node == nullptr || steps == 0 || !x->fact.shape || x->fact.shape->empty()) return false;
  if (node->type == "Concat") {
    const size_t axis = normalize_axis(node->attributes.get<int64_t>("axis"), rank_of(x));
    return axis + 1 == rank_of(x) && node->inputs == Values(2, node->inputs[0]);
  }
  const Value* from = node->input(0);
  const std::string& type = node->type;
  const bool scales =
      type == "Mul" && node->inputs[1]->constant() && node->inputs[1]->constant().count() == 1;
  return (scales || type == "Cos" || type == "Sin" || type == "Cast" || type == "Unsqueeze") &&
         from->fact.shape && !from->fact.shape->empty() &&
         from->fact.shape->back() == x->fact.shape->back() && repeats_its_half(from, steps - 1);
}

// The tables are nodes of their own, so that the layers come to share them.
Value* fuse_rotary(Builder& b, const Match& m) {
  Value* x = rotated_value(m);
  Value* cos = m["cos"];
  Value* sin = m["sin"];
  if (x == nullptr || !is(x->fact.dtype, Floats) || cos->fact.shape != sin->fact.shape)
    return nullptr;
  const bool by_pair = Builder::shape(cos).back() != Builder::shape(x).back();
  const auto half = [&](Value* table, int64_t side) {
    return by_pair ? table : half_of(b, table, side);
  };
  const bool turns = by_pair || (repeats_its_half(cos) && repeats_its_half(sin));
  return b.op(std::string(kRotate),
              {x, concat(b, {half(cos, 0), half(sin, 1)}, -1),
               concat(b, {b.op("Neg", {half(sin, 0)}), half(cos, 1)}, -1)},
              {{"turns", int64_t{turns}}});
}

// What `x` was before it was widened from `dtype`, or null.
Value* narrowed(Builder& b, Value* x, DType dtype) {
  if (const Tensor& wide = x->constant()) {
    const Tensor narrow = converted(wide, dtype);
    return identical(converted(narrow, wide.dtype), wide) ? b.constant(narrow) : nullptr;
  }
  const Node* cast = x->producer;
  const bool widens =
      cast != nullptr && cast->type == "Cast" && cast->inputs[0]->fact.dtype == dtype;
  return widens ? cast->inputs[0] : nullptr;
}

// A device keeps the scores in float32 by itself, so a 16-bit model needs no casts around them. If
// its operator lost precision in the trials, the lowering widens the operands again.
Value* narrow_attention(Builder& b, const Match& m) {
  const DType dtype = b.node.output()->fact.dtype;
  if (!m.is_closed() || m["k"]->fact.dtype != dtype || m["v"]->fact.dtype != dtype) return nullptr;
  const Node& attention = m.node("y");
  Values inputs = attention.inputs;
  for (const size_t i : {heads::Query, heads::Bias}) {
    if (attention.input(i) == nullptr) continue;
    inputs[i] = narrowed(b, inputs[i], dtype);
    if (inputs[i] == nullptr) return nullptr;
  }
  return b.op(attention.type, std::move(inputs), attention.attributes);
}

// Rules that are worth applying if the device has one of these operators.
struct Fusion {
  std::vector<std::string_view> operators;
  RuleSet rules;

  Fusion(std::vector<std::string_view> any_of, const std::vector<Rule>& entries)
      : operators(std::move(any_of)) {
    rules.add(entries);
  }
};

// In order, so that a longer pattern is seen intact. Never destroyed: other threads may still be
// loading at exit.
const auto& kFusions = *new std::vector<Fusion>{
    {{"Gemm", "Matmul"}, weight_rules()},
    {{"Mul"}, rms_norm_rules()},
    {{"Mul"}, wide_square_rules()},
    {{"Mul"}, {{"rotary", rotary_patterns(), fuse_rotary}}},
    {{"Silu", "SiluAndMul"},
     {{"silu", {"Mul(x, Sigmoid(x))", cat("Mul(", kSilu, "(x), up)")}, fuse_silu}}},
    {{"Addmm", "Linear"}, {{"addmm", {"Add(product:MatMul(a, w), term)"}, fuse_addmm}}},
    {{"ScaledDotProductAttention"},
     {{"narrow-attention",
       {cat("Cast(y:", heads::kAttention, "(q, k, v, bias?, past?, lengths?))")},
       narrow_attention}}},
};

void fuse_with_bodies(Graph& graph, const Findings& findings) {
  const auto has = [&](std::string_view name) { return findings.has(name); };
  if (has("ScaledDotProductAttention")) fuse_attention(graph);
  for (const Fusion& fusion : kFusions) {
    if (std::ranges::any_of(fusion.operators, has))
      rewrite(graph, [&](Node& node) { return fusion.rules.apply(graph, node); });
  }
  if (has("Gemm") || has("Matmul")) merge_products(graph);
  for (const Node& node : graph.nodes) {
    for (Graph* body : node.bodies()) fuse_with_bodies(*body, findings);
  }
}

}  // namespace

void fuse(Graph& graph, const Findings& findings) {
  fuse_with_bodies(graph, findings);
  simplify(graph);
}

}  // namespace graphkiln::device
