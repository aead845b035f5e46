// Keeps quantized weights next to the products that read them.

#include "optimizer/rules/quantization.h"

#include <algorithm>

#include "ops/support/axes.h"
#include "optimizer/engine/rule.h"

namespace graphkiln {
namespace {

bool dequantizes_bytes(const Node* node) {
  if (node == nullptr || node->type != "DequantizeLinear") return false;
  const DType dtype = node->inputs[0]->fact.dtype;
  return dtype == DType::Int8 || dtype == DType::UInt8;
}

bool is_quantized_products_weight(const Value* value) {
  return std::ranges::any_of(value->users, [&](const Node* user) {
    return (user->type == "Conv" || user->type == "MatMul") && user->inputs[1] == value &&
           dequantizes_bytes(user->inputs[0]->producer);
  });
}

Value* transpose_before_dequantizing(Builder& b, const Match& m) {
  Attributes attributes = m.node("real").attributes;
  if (attributes.integer("block_size", 0) != 0) return nullptr;
  const size_t rank = m["w"]->constant().rank();
  if (m["scale"]->constant().count() != 1) {
    const Ints order = permutation_of(b.attributes, rank);
    const auto axis = static_cast<int64_t>(normalize_axis(attributes.integer("axis", 1), rank));
    attributes.set("axis", std::ranges::find(order, axis) - order.begin());
  }
  return b.op("DequantizeLinear",
              {b.op("Transpose", {m["w"]}, b.attributes), m["scale"], m["zero"]}, attributes);
}

const Simplifications registered{
    {"transpose-quantized",
     {"Transpose(real:DequantizeLinear($w, $scale, zero?))"},
     transpose_before_dequantizing},
};

}  // namespace

bool feeds_quantized_product(const Node& node) {
  if (!dequantizes_bytes(&node)) return false;
  return is_quantized_products_weight(node.output()) ||
         std::ranges::any_of(node.output()->users, [](const Node* user) {
           return user->type == "Transpose" && is_quantized_products_weight(user->output());
         });
}

}  // namespace graphkiln
