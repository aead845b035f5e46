#pragma once

#include "base/function_ref.h"
#include "ops/core/builder.h"

// An expansion just asks for the ranks that it needs. Where only a run can tell one, as after an If
// whose branches differ in rank, the node is expanded for each rank, and Ifs choose among those.
namespace graphkiln {

// What `Builder::shape` throws.
struct UnknownRank : Error {
  explicit UnknownRank(const Value* value);
  const Value* value;
};

// Replaces a node, or leaves it, and returns the values that stand for its outputs.
using Expansion = FunctionRef<Values(Graph&, Node&)>;

// Calls `expand` on the node, or on copies of it whose inputs have each of their possible ranks.
Values expand_for_any_rank(Graph& graph, Node& node, Expansion expand);

// `x`, or else a view of it that states its unknown rank, and checks it in the run.
Value* with_rank(Builder& b, Value* x, size_t rank);

}  // namespace graphkiln
