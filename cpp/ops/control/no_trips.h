// The shapes of what a Loop or Scan stacks, when its body never runs.

#pragma once

#include <vector>

#include "graph/graph.h"

namespace graphkiln {

class Builder;

// What a body would give for inputs with these facts, by its shape rules alone.
std::vector<Fact> foreseen_outputs(const Graph& body, const std::vector<Fact>& inputs);

// Gives a stack without items the sizes that the model declares for an item, where the rules found
// none. A negative size is free. This is spelt in standard operators, so it survives an export.
Value* with_declared_sizes(Builder& b, Value* stack, int64_t axis, const Ints& declared);

}  // namespace graphkiln
