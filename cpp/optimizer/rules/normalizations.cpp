// Normalizations that exporters spell out in arithmetic.

#include "optimizer/engine/rule.h"
#include "optimizer/rules/scaling.h"

namespace graphkiln {
namespace {

bool averages_last_axis(const Node& mean) {
  const Ints axes = mean.inputs[1]->constant().to_ints();
  const int64_t last = std::ssize(Builder::shape(mean.inputs[0])) - 1;
  return mean.attributes.flag("keepdims", true) && (axes == Ints{-1} || axes == Ints{last});
}

bool is_row_of(const Value* row, const Value* x) {
  const auto& shape = x->fact.shape;
  return shape && !shape->empty() && row->fact.shape == Dims{shape->back()};
}

Value* normalization(Builder& b, const Match& m, std::string type) {
  Value* x = m["x"];
  if (x->fact.dtype != DType::Float32 || !m.has_ranks() || !m.is_closed() ||
      !averages_last_axis(m.node("spread")))
    return nullptr;
  const Dims& shape = Builder::shape(x);
  if (shape.empty() || !shape.back().is_constant()) return nullptr;
  Value* ones = b.op("Expand", {b.scalar(1, x), b.ints({shape.back().value()})});
  return b.op(std::move(type), {x, ones}, {{"epsilon", static_cast<float>(m.number("epsilon"))}});
}

Value* layer_norm(Builder& b, const Match& m) {
  return m.has_ranks() && averages_last_axis(m.node("mean"))
             ? normalization(b, m, "LayerNormalization")
             : nullptr;
}

Value* rms_norm(Builder& b, const Match& m) { return normalization(b, m, "RMSNormalization"); }

Value* absorb_scale(Builder& b, const Match& m) {
  if (!m.is_closed() || !is_row_of(m["factor"], m["x"]) || !is_row_of(m["scale"], m["x"]))
    return nullptr;
  if (!can_absorb(m["scale"]->constant(), m["factor"]->constant())) return nullptr;
  const Node& norm = m.node("norm");
  return b.op(norm.type, {m["x"], b.op("Mul", {m["scale"], m["factor"]})}, norm.attributes);
}

Value* absorb_bias(Builder& b, const Match& m) {
  if (!m.is_closed() || !is_row_of(m["bias"], m["x"])) return nullptr;
  return b.op("LayerNormalization", {m["x"], m["scale"], m["bias"]}, m.node("norm").attributes);
}

// PyTorch exports a group normalization as the instance normalization of whole groups.
Value* group_norm(Builder& b, const Match& m) {
  if (!m.has_ranks() || !m.is_closed()) return nullptr;
  const Dims &shape = Builder::shape(m["x"]), &grouped = Builder::shape(m["grouped"]);
  if (shape.size() < 3 || grouped.size() < 3 || grouped[0] != shape[0] || !shape[1].is_constant() ||
      !grouped[1].is_constant() ||
      (b.node.output()->fact.shape != shape && m["outer"]->fact.elements != shape))
    return nullptr;
  const int64_t channels = shape[1].value();
  const int64_t groups = grouped[1].value();
  if (channels == 0 || groups == 0 || channels % groups != 0) return nullptr;
  const auto per_channel = [&](std::string_view name) {
    Value* column = b.op("Unsqueeze", {m[name], b.ints({1})});
    return b.op("Reshape", {b.op("Expand", {column, b.ints({groups, channels / groups})}),
                            b.ints({channels})});
  };
  return b.op(
      "GroupNormalization", {m["x"], per_channel("scale"), per_channel("bias")},
      {{"num_groups", groups}, {"epsilon", m.node("norm").attributes.real("epsilon", 1e-5F)}});
}

// Whether `operand` has one number for each channel of `x`, and broadcasts along the other axes.
bool is_per_channel(const Value* operand, const Value* x) {
  const Dims &own = Builder::shape(operand), &shape = Builder::shape(x);
  return own.size() <= shape.size() && own.size() + 1 >= shape.size() &&
         own[own.size() + 1 - shape.size()] == shape[1] && product(own) == shape[1];
}

Value* absorb_into_groups(Builder& b, const Match& m) {
  if (!m.has_ranks() || !m.is_closed() || !is_per_channel(m["operand"], m["x"])) return nullptr;
  const bool scales = b.node.type == "Mul";
  for (const char* name : {"scale", "bias"}) {
    if (m[name]->fact.dtype != m["x"]->fact.dtype ||
        !can_absorb(m[name]->constant(), m["operand"]->constant()))
      return nullptr;
  }
  Value* flat = b.op("Reshape", {m["operand"], b.ints({-1})});
  Value* scale = scales ? b.op("Mul", {m["scale"], flat}) : m["scale"];
  return b.op("GroupNormalization", {m["x"], scale, b.op(b.node.type, {m["bias"], flat})},
              m.node("norm").attributes);
}

Value* softmax(Builder& b, const Match& m) {
  const Ints axes = m["axes"]->constant().to_ints();
  const auto keeps_axes = [&](std::string_view name) {
    return m.node(name).attributes.flag("keepdims", true);
  };
  if (axes.size() != 1 || axes != m["sum_axes"]->constant().to_ints() || !keeps_axes("top") ||
      !keeps_axes("sum") || !m.is_closed())
    return nullptr;
  return b.op(b.node.type == "Div" ? "Softmax" : "LogSoftmax", {m["x"]}, {{"axis", axes[0]}});
}

// `value` divided by the root of its mean square, in each spelling. It is named `name` inside.
std::vector<std::string> over_root_mean_square(std::string_view value, std::string_view name) {
  std::vector<std::string> patterns;
  for (const std::string& square :
       {cat("Pow(", name, ", 2)"), cat("Mul(", name, ", ", name, ")")}) {
    const std::string root = cat("Sqrt(Add(spread:ReduceMean(", square, ", $axes), #epsilon))");
    patterns.push_back(cat("Div(", value, ", ", root, ")"));
    patterns.push_back(cat("Mul(", value, ", Reciprocal(", root, "))"));
    patterns.push_back(cat("Mul(", value, ", Div(1, ", root, "))"));
  }
  return patterns;
}

const Simplifications registered{
    {"softmax",
     {"Div(powers:Exp(Sub(x, top:ReduceMax(x, $axes))), sum:ReduceSum(powers, $sum_axes))",
      "Sub(shifted:Sub(x, top:ReduceMax(x, $axes)), Log(sum:ReduceSum(Exp(shifted), $sum_axes)))"},
     softmax},
    {"layer-norm",
     over_root_mean_square("centred:Sub(x, mean:ReduceMean(x, $mean_axes))", "centred"), layer_norm,
     1},
    {"rms-norm", over_root_mean_square("x", "x"), rms_norm},
    {"norm-scale",
     {"Mul(norm:LayerNormalization(x, $scale), $factor)",
      "Mul(norm:RMSNormalization(x, $scale), $factor)"},
     absorb_scale},
    {"norm-bias", {"Add(norm:LayerNormalization(x, scale), $bias)"}, absorb_bias},
    {"grouped-instance-norm",
     {"Reshape(norm:InstanceNormalization(grouped:Reshape(x, inner), $scale, $bias), outer)"},
     group_norm,
     1},
    {"group-norm-affine",
     {"Mul(norm:GroupNormalization(x, $scale, $bias), $operand)",
      "Add(norm:GroupNormalization(x, $scale, $bias), $operand)"},
     absorb_into_groups},
};

}  // namespace
}  // namespace graphkiln
