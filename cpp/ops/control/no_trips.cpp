#include "ops/control/no_trips.h"

#include <algorithm>

#include "base/system/cancellation.h"
#include "ops/core/builder.h"
#include "ops/core/inference.h"

namespace graphkiln {
namespace {

// Sizes that were symbols at load, and the numbers that they are now.
using Sizes = std::vector<std::pair<Dim, Dim>>;

// The rule of a node with bodies sees only what held of those at load.
void substitute(const Sizes& sizes, Fact& fact) {
  if (!fact.shape) return;
  for (Dim& size : *fact.shape) {
    const auto found = std::ranges::find(sizes, size, &Sizes::value_type::first);
    if (found != sizes.end()) size = found->second;
  }
}

// With no item, the kernel leaves the sizes that it cannot find at zero.
Value* filled_in(Builder& b, Value* shape, int64_t axis, const Ints& sizes) {
  Value* count = b.op("Gather", {shape, b.ints({axis})});
  Value* one_if_both_zero = b.op("Sub", {b.ints({1}), b.op("Add", {shape, count})});
  return b.op("Max", {shape, b.op("Mul", {b.ints(sizes), one_if_both_zero})});
}

// Without so much as a rank, it gives the shape (0,).
Value* widened_to(Builder& b, Value* shape, const Ints& sizes) {
  Value* measure = b.op("Add", {b.op("Shape", {shape}), b.op("ReduceSum", {shape})});
  Value* blind = b.cast(b.op("Equal", {measure, b.ints({1})}), DType::Int64);
  return b.op("Concat",
              {b.op("Tile", {shape, b.op("Sub", {b.ints({1}), blind})}),
               b.op("Tile", {b.ints(sizes), blind})},
              {{"axis", int64_t{0}}});
}

}  // namespace

std::vector<Fact> foreseen_outputs(const Graph& body, const std::vector<Fact>& inputs) {
  std::vector<std::optional<Fact>> found(body.value_count());
  const auto fact_of = [&](const Value* value) -> const Fact* {
    if (value == nullptr) return nullptr;
    const std::optional<Fact>& fact = found[value->number];
    return fact ? &*fact : &value->fact;
  };
  Sizes sizes;
  for (size_t i = 0; i < std::min(inputs.size(), body.inputs.size()); ++i) {
    const Dims before = body.inputs[i]->fact.shape.value_or(Dims{});
    const Dims now = inputs[i].shape.value_or(Dims{});
    for (size_t axis = 0; axis < before.size() && before.size() == now.size(); ++axis) {
      if (!before[axis].is_constant()) sizes.emplace_back(before[axis], now[axis]);
    }
    found[body.inputs[i]->number] = inputs[i];
  }
  for (const Node& node : body.nodes) {
    if (node.erased) continue;
    check_cancelled();
    std::vector<const Fact*> operands(node.inputs.size());
    std::ranges::transform(node.inputs, operands.begin(), fact_of);
    try {
      Inference rule(node, std::move(operands));
      for (size_t i = 0; Fact& fact : rule.run()) {
        substitute(sizes, fact);
        found[node.outputs[i++]->number] = std::move(fact);
      }
    } catch (const Error& error) {
      // A body need not suit operands on which it does not run.
      if (error.fault() == Fault::Resource) throw;
    }
  }
  std::vector<Fact> outputs;
  for (const Value* output : body.outputs()) outputs.push_back(*fact_of(output));
  return outputs;
}

Value* with_declared_sizes(Builder& b, Value* stack, int64_t axis, const Ints& declared) {
  const int64_t rank = std::ssize(declared) + 1;
  const auto& inferred = stack->fact.shape;
  if (declared.empty() || declared.size() >= kMaxRank || axis < -rank || axis >= rank) return stack;
  if (inferred && std::ssize(*inferred) != rank) return stack;
  if (axis < 0) axis += rank;
  Ints sizes = declared;
  sizes.insert(sizes.begin() + axis, 0);
  for (int64_t i = 0; i < rank; ++i) {
    // The bound keeps the products below from overflowing.
    const bool usable = sizes[i] > 0 && sizes[i] < 1 << 24;
    if (!usable || (inferred && (*inferred)[i].is_constant())) sizes[i] = 0;
  }
  if (inferred && std::ranges::max(sizes) == 0) return stack;
  Value* shape = b.op("Shape", {stack});
  Value* target = inferred ? filled_in(b, shape, axis, sizes) : widened_to(b, shape, sizes);
  return b.op("Reshape", {stack, target}, {{"allowzero", int64_t{1}}});
}

}  // namespace graphkiln
