#pragma once

#include "backends/cpu/formula.h"
#include "ops/builder.h"
#include "ops/inference.h"
#include "ops/restorable.h"

// A fused node is a formula, alone ("graphkiln.Map") or after a head such as a convolution. The
// head's inputs come first, and the attribute "head_inputs" counts them.
namespace graphkiln::cpu {

// Builds a node that computes one term.
Value* map(Builder& b, Opcode opcode, Values operands);

// Builds a head in place of the builder's node, whose attributes it keeps. If input 1 is packed,
// `weights` is what it was packed from.
Value* head(Builder& b, std::string type, Values inputs, const Value* weights,
            Attributes more = {});

// Checks a node's formula, whose operands follow `head_inputs` others.
void check_formula(Inference& rule, size_t head_inputs);
// Lets a type pass that is not known until a run.
void expect_type(Inference& rule, size_t input, DType dtype);
inline void expect_float(Inference& rule, size_t input) {
  expect_type(rule, input, DType::Float32);
}
// The attribute "packed_from", checked to be a shape that weights can have.
Shape packed_from(const Inference& rule);
// Checks that an input is a constant of this type and shape.
void expect_constant(Inference& rule, size_t input, DType dtype, const Shape& shape);
// The same for a head's input 1, in float32 or bfloat16.
void expect_packed(Inference& rule, const Shape& shape);

// The shape rule of the operator `type` on a head's own inputs, then of the formula.
// The head has as many inputs as that operator may, unless `count` says otherwise.
void infer_head(Inference& rule, std::string_view type, size_t count = 0);

// Merges each formula with the formulas and the one head that only it reads.
void fuse_elementwise(Graph& graph);

}  // namespace graphkiln::cpu
