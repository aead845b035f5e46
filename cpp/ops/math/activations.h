#pragma once

#include <span>

#include "graph/attributes.h"
#include "ops/core/op.h"
#include "ops/math/expression.h"

namespace graphkiln {

// An operator that is an expression in its one input. Backends derive their forms from that.
struct Activation {
  Op op;
  Expression (*expression)(const Attributes&);
};

std::span<const Activation> activations();
// `type` is one of those.
Expression expression_of(std::string_view type, const Attributes& attributes);

// Makes a function of real numbers take integers too, as the standard has it for some.
Op with_integers(Op op);

}  // namespace graphkiln
