// Finds softmax(q k * scale + mask) v in the spellings that exporters use.

#include <cmath>

#include "backends/cpu/attention/attention.h"
#include "ops/support/axes.h"

namespace graphkiln::cpu {
namespace {

std::vector<std::string> spellings() {
  std::vector<std::string> patterns;
  for (const char* scores :
       {"Mul(MatMul(q, k), #times)", "Div(MatMul(q, k), #over)", "MatMul(q, k)"}) {
    for (const std::string& masked : {cat("Add(", scores, ", mask)"), cat(scores)}) {
      const std::string weights = cat("weights:Softmax(", masked, ")");
      patterns.push_back(cat("MatMul(", weights, ", v)"));
      patterns.push_back(cat("MatMul(guard:Where(IsNaN(", weights, "), 0, weights), v)"));
    }
  }
  return patterns;
}

const Pattern kScaled("Mul(x, #factor)"), kRepeated("Reshape(expanded:Expand(x, target), shape)");

// Moves a constant factor of an operand into `scale`.
Value* unscaled(Value* operand, double& scale) {
  kScaled.match(operand, [&](const Match& m) {
    scale *= m.number("factor");
    operand = m["x"];
    return true;
  });
  return operand;
}

// Keys or values whose heads are repeated for a group of queries, as batch, heads, repeats, length
// and width. The repeats are then strides and not copies. Null if they are not spelt so.
//
// Only in an empty batch may the length differ from the operand's, and there Attention ignores it.
Value* grouped(Builder& b, Value* operand) {
  Value* result = nullptr;
  kRepeated.match(operand, [&](const Match& m) {
    const auto& target = m["target"]->fact.elements;
    const auto& shape = m["expanded"]->fact.shape;
    const auto& joined = operand->fact.shape;
    if (!target || target->size() != 5 || !shape || shape->size() != 5 || !joined ||
        joined->size() != 4) {
      return false;
    }
    const Dim heads = (*shape)[1] * (*shape)[2];
    const Dim& width = (*shape)[4];
    if (!heads.is_constant() || heads.value() <= 1 || !width.is_constant() || width == 0 ||
        (*joined)[0] != (*target)[0] || (*joined)[1] != heads ||
        !(*joined)[2].equals_unless_zero((*target)[3]) || (*joined)[3] != width) {
      return false;
    }
    result = m["expanded"];
    if ((*shape)[0] == (*joined)[0] || (*joined)[2].is_positive()) return true;
    // With no keys, the Reshape can also change the size of the batch.
    Value* sizes = m["target"];
    if ((*target)[1] * (*target)[2] != heads || (*target)[4] != width) {
      const Ints fixed{0, (*shape)[1].value(), (*shape)[2].value(), 0, width.value()};
      sizes = b.op("Max", {sizes, b.ints(fixed)});
    }
    result = b.op("Reshape", {result, sizes}, {{"allowzero", int64_t{1}}});
    return true;
  });
  return result;
}

Value* grouped_attention(Builder& b, Value* q, Value* k, Value* v, Value* mask,
                         const Attention& node) {
  const Node* transpose = k->producer;
  if (transpose == nullptr || transpose->type != "Transpose" || Builder::shape(q).size() != 4)
    return nullptr;
  k = grouped(b, transpose->inputs[0]);
  v = grouped(b, v);
  if (k == nullptr || v == nullptr || permutation_of(transpose->attributes, 4) != Ints{0, 1, 3, 2})
    return nullptr;
  const Dim heads = Builder::shape(k)[1];
  const Dim repeats = Builder::shape(k)[2];
  if (Builder::shape(v)[1] != heads || Builder::shape(v)[2] != repeats) return nullptr;
  if (mask != nullptr && (Builder::shape(mask).size() != 4 || Builder::shape(mask)[1] != 1))
    return nullptr;
  // A query with one head is broadcast to all.
  if (Builder::shape(q)[1] != heads * repeats)
    q = b.op("Expand", {q, b.ints({1, (heads * repeats).value(), 1, 1})});

  Value* axis = b.ints({2});
  q = b.op("Reshape",
           {b.op("Unsqueeze", {q, axis}), b.ints({0, heads.value(), repeats.value(), 0, 0})});
  k = b.op("Transpose", {k}, {{"perm", Ints{0, 1, 2, 4, 3}}});
  if (mask != nullptr) mask = b.op("Unsqueeze", {mask, axis});
  Value* result = build_node(b, node, {q, k, v, mask})[0];
  return b.op("Squeeze",
              {b.op("Reshape", {result, b.ints({0, (heads * repeats).value(), 1, 0, 0})}), axis});
}

Value* lower(Builder& b, const Match& m) {
  if (!m.has_ranks()) return nullptr;
  for (const Value* operand : {m["q"], m["k"], m["v"]}) {
    if (!is_float(operand) || Builder::shape(operand).size() < 2) return nullptr;
  }
  const size_t rank = Builder::shape(m["weights"]).size();
  if (!m.is_closed() ||
      normalize_axis(m.node("weights").attributes.integer("axis", -1), rank) + 1 != rank)
    return nullptr;
  double scale = m["times"] != nullptr  ? m.number("times")
                 : m["over"] != nullptr ? 1 / m.number("over")
                                        : 1;
  Value* q = unscaled(m["q"], scale);
  Value* k = unscaled(m["k"], scale);
  if (!std::isnormal(static_cast<float>(scale))) return nullptr;
  const Attention node{static_cast<float>(scale), m["guard"] != nullptr};
  Value* result = grouped_attention(b, q, k, m["v"], m["mask"], node);
  return result != nullptr ? result : build_node(b, node, {q, k, m["v"], m["mask"]})[0];
}

const Registration registered({
    .nodes = {lowered<Attention>({3, 4})},
    .region_rules = {{"attention", spellings(), lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
