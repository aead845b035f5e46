// Moves a Slice or Gather ahead of the row-wise operators that feed only it, so that they compute
// just the rows that it keeps: a classifier's first token, or a language model's last.

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "ops/core/op.h"
#include "ops/support/axes.h"
#include "optimizer/engine/rule.h"

namespace graphkiln {
namespace {

constexpr std::string_view kName = "select-rows-early";

// Broadcasting aligns shapes at their ends, so an axis is counted from there: 1 is the last.
struct Axis {
  size_t from_end;

  size_t of(const Value* value) const { return value->fact.shape->size() - from_end; }
  Dim size(const Value* value) const {
    return value->fact.shape->size() < from_end ? Dim(1) : (*value->fact.shape)[of(value)];
  }
};

bool is_one_of(const Node& node, std::initializer_list<std::string_view> types) {
  return std::ranges::count(types, node.type) > 0;
}

bool is_product(const Node& node) {
  return is_one_of(node, {"MatMul", "MatMulInteger", "com.microsoft.MatMulNBits"});
}

bool is_single(const Value* value) { return value == nullptr || product(*value->fact.shape) == 1; }

// Whether each index of the result along `axis` depends on just that index of the operands.
bool is_row_wise(const Node& node, Axis axis) {
  const size_t rank = node.output()->fact.shape->size();
  const auto own_axis = [&] { return normalize_axis(node.attributes.integer("axis", -1), rank); };
  if (node.type == "com.microsoft.MatMulNBits") return axis.from_end > 1;
  if (is_product(node))
    return axis.from_end > 1 && node.inputs[1]->fact.shape->size() == 2 && is_single(node.input(2));
  if (is_one_of(node, {"LayerNormalization", "RMSNormalization"}))
    return axis.of(node.output()) < own_axis();
  if (is_one_of(node, {"Softmax", "LogSoftmax"})) return axis.of(node.output()) != own_axis();
  if (is_one_of(node, {"ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"})) {
    const Value* axes = node.input(1);
    return node.attributes.flag("keepdims", true) && axes != nullptr && axes->constant() &&
           axes->constant().count() > 0 &&
           !axis_set(axes->constant().to_ints(), rank)[axis.of(node.output())];
  }
  if (is_one_of(node, {"QuantizeLinear", "DequantizeLinear"}))
    return is_single(node.inputs[1]) && node.attributes.integer("block_size", 0) == 0;
  // The others that take any layout are element-wise.
  return (node.op->flags & KeepsLayout) != 0 && !is_one_of(node, {"Pad", "DynamicQuantizeLinear"});
}

// The places of the inputs whose rows become the result's. Empty if rows cannot be selected there.
std::vector<size_t> row_inputs(const Node& node, Axis axis) {
  const auto lacks_rank = [](const Value* value) { return value != nullptr && !value->fact.shape; };
  // Building a node anew only once keeps a chain of selections from taking quadratic time.
  if (node.outputs.size() != 1 || node.attributes.has(kReserved) || node.rule == kName ||
      std::ranges::any_of(node.inputs, lacks_rank) || !is_row_wise(node, axis)) {
    return {};
  }
  if (is_product(node) || node.type.starts_with("Reduce")) return {0};
  std::vector<size_t> places;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i] == nullptr || axis.size(node.inputs[i]) == 1) continue;
    // Only a run can tell whether this one is broadcast, or does not fit.
    if (axis.size(node.inputs[i]) != axis.size(node.output())) return {};
    places.push_back(i);
  }
  return places;
}

// The row-wise nodes whose results reach nothing but one reader of `x`, from last to first.
std::vector<const Node*> exclusive_producers(const Value* x, Axis axis) {
  std::vector<const Node*> nodes;
  std::unordered_map<const Value*, size_t> uses_inside;
  for (std::vector<const Value*> reads{x}; !reads.empty();) {
    const Value* value = reads.back();
    reads.pop_back();
    if (++uses_inside[value] < value->uses() || value->producer == nullptr) continue;
    const std::vector<size_t> places = row_inputs(*value->producer, axis);
    if (!places.empty()) nodes.push_back(value->producer);
    for (const size_t place : places) reads.push_back(value->producer->inputs[place]);
  }
  return nodes;
}

// `select(x)`, computed from selected operands. `select` keeps its argument's rank.
Value* select_early(Builder& b, Value* x, Axis axis, FunctionRef<Value*(Value*)> select) {
  const std::vector<const Node*> nodes = exclusive_producers(x, axis);
  // Short of a product there is little to save, and fusions to lose.
  if (std::ranges::none_of(nodes, [](const Node* node) { return is_product(*node); }))
    return nullptr;
  const auto rebuilt = [&](const Node& node, Values inputs) {
    Value* result = b.op(node.type, std::move(inputs), node.attributes);
    result->producer->origin = node.origin;
    return result;
  };
  const auto select_operand = [&](Value* value) {
    const Node* source = value->producer;
    if (source == nullptr || source->type != "DequantizeLinear" ||
        row_inputs(*source, axis).empty()) {
      return select(value);
    }
    // Though others read it too, it must stay next to a product for that to be done in integers.
    return rebuilt(*source, {select(source->inputs[0]), source->inputs[1], source->input(2)});
  };
  std::unordered_map<const Value*, Value*> selected;
  for (const Node* node : std::views::reverse(nodes)) {
    Values inputs = node->inputs;
    for (const size_t place : row_inputs(*node, axis)) {
      Value*& rows = selected[inputs[place]];
      if (rows == nullptr) rows = select_operand(inputs[place]);
      inputs[place] = rows;
    }
    selected[node->output()] = rebuilt(*node, std::move(inputs));
  }
  return selected[x];
}

Axis axis_of(const Value* x, int64_t axis) {
  const size_t rank = Builder::shape(x).size();
  return {rank - normalize_axis(axis, rank)};
}

Value* slice_early(Builder& b, const Match& m) {
  if (m["axes"]->constant().count() != 1) return nullptr;
  const Axis axis = axis_of(m["x"], m["axes"]->constant().to_ints()[0]);
  if (axis.size(m["x"]) == 1 || axis.size(m["x"]) == axis.size(b.node.output())) return nullptr;
  return select_early(b, m["x"], axis, [&](Value* value) {
    Value* axes = b.ints({static_cast<int64_t>(axis.of(value))});
    return b.op("Slice", {value, m["start"], m["end"], axes, m["step"]});
  });
}

Value* gather_early(Builder& b, const Match& m) {
  const Axis axis = axis_of(m["x"], b.attributes.integer("axis", 0));
  const Dim size = axis.size(m["x"]);
  const Dims& picks = Builder::shape(m["indices"]);
  const Dim count = product(picks);
  // Indices may repeat, so there could be more of them than rows.
  const bool fewer = count.is_constant() && count.value() < (size.is_constant() ? size.value() : 2);
  if (picks.size() > 1 || size == 1 || !fewer) return nullptr;
  Value* indices = picks.empty() ? b.op("Unsqueeze", {m["indices"], b.ints({0})}) : m["indices"];
  Value* rows = select_early(b, m["x"], axis, [&](Value* value) {
    return b.op("Gather", {value, indices}, {{"axis", static_cast<int64_t>(axis.of(value))}});
  });
  if (rows == nullptr || !picks.empty()) return rows;
  return b.op("Squeeze", {rows, b.ints({static_cast<int64_t>(axis.of(rows))})});
}

Value* select_rows_early(Builder& b, const Match& m) {
  if (!m.has_ranks() || !b.node.output()->fact.shape || m["x"]->producer == nullptr) return nullptr;
  return b.node.type == "Slice" ? slice_early(b, m) : gather_early(b, m);
}

const Simplifications registered{
    {kName, {"Slice(x, start, end, $axes, step?)", "Gather(x, indices)"}, select_rows_early},
};

}  // namespace
}  // namespace graphkiln
