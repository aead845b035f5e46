#pragma once

#include "backends/cpu/elementwise/program.h"
#include "backends/cpu/registry.h"

// A fused node is a program, alone ("graphkiln.Elementwise") or after an anchor such as a
// convolution. The anchor's inputs come first, and the attribute "anchor_inputs" counts them.
namespace graphkiln::cpu {

// Emits the node's program as a step of its own, after `anchor` if it has one.
void emit_program(Binder& binder, const View& anchor = {});

// The same attributes for an anchor with so many inputs, and nothing fused yet.
Attributes as_anchor(Attributes attributes, size_t inputs);
// Builds an anchor in place of the builder's node, whose attributes it keeps.
template <class N>
Value* build_anchor(Builder& b, const N& node, const Values& inputs) {
  return build_node(b, node, inputs, as_anchor(b.attributes, inputs.size()))[0];
}

// The shape rule of the operator `type` on an anchor's own inputs, then of the program. Input 1
// stands for float32 weights of the shape `packed`, unless that is empty. The anchor has as many
// inputs as that operator may, unless `count` says otherwise.
void infer_anchor(Inference& rule, std::string_view type, const Shape& packed = {},
                  size_t count = 0);

// Merges each program with the programs and the one anchor that only it reads.
void fuse_elementwise(Graph& graph);

}  // namespace graphkiln::cpu
