#pragma once

#include "backends/cpu/elementwise/formula.h"
#include "backends/cpu/registry.h"

// A fused node is a formula, alone ("graphkiln.Map") or after an anchor such as a convolution. The
// anchor's inputs come first, and the attribute "anchor_inputs" counts them.
namespace graphkiln::cpu {

// Builds a node that computes one term.
Value* map(Builder& b, Opcode opcode, Values operands);

// The same attributes for an anchor with so many inputs, and nothing fused yet.
Attributes as_anchor(Attributes attributes, size_t inputs);
// Builds an anchor in place of the builder's node, whose attributes it keeps.
template <class N>
Value* build_anchor(Builder& b, const N& node, const Values& inputs) {
  return build_node(b, node, inputs, as_anchor(b.attributes, inputs.size()))[0];
}

// Checks a node's formula, whose operands follow `anchor_inputs` others.
void check_formula(Inference& rule, size_t anchor_inputs);

// The shape rule of the operator `type` on an anchor's own inputs, then of the formula. Input 1
// stands for float32 weights of the shape `packed`, unless that is empty. The anchor has as many
// inputs as that operator may, unless `count` says otherwise.
void infer_anchor(Inference& rule, std::string_view type, const Shape& packed = {},
                  size_t count = 0);

// Merges each formula with the formulas and the one anchor that only it reads.
void fuse_elementwise(Graph& graph);

}  // namespace graphkiln::cpu
