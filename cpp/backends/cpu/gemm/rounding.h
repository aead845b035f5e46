#pragma once

#include <optional>

#include "backends/cpu/gemm/packing.h"

// Products that round their operands, because `precision` or the file allows it.
namespace graphkiln::cpu {

// The narrowest operands that `precision` allows, if they are the faster ones for this matrix.
std::optional<Operands> rounding_for(const Panels& matrix, Precision precision);

// Has block-quantized weights meet rows of bytes, if `precision` or else the file allows it.
void allow_byte_rows(Packing& codes, Precision precision, bool file_allows);

bool is_finite(const Tensor& weights);
// Whether float16 keeps each row of so many floats to its own precision.
bool fits_float16(const Tensor& weights, int64_t row_length);

// Emits the step that rounds the dense rows of `x`, which have `depth` floats.
void emit_rounding(Binder& binder, const MicroKernel& kernel, const View& x, int64_t depth,
                   const View& to);

// The left operand of a product with these weights, which end in depth by columns: `x`, or its
// rounded rows as an axis of bytes. All products of one value share those.
Value* left_operand(Builder& b, Value* x, const Packing& weights);
// The shape rule of an anchor that multiplies such an operand by these weights.
void infer_product(Inference& rule, const Packing& weights);

// Lets the programs that are fused into rounded products take a quicker Gelu.
void roughen_epilogues(Graph& graph);

}  // namespace graphkiln::cpu
