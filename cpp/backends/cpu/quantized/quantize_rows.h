#pragma once

#include "backends/cpu/registry.h"

// Activations in 8 bits, for products that may round them. The last axis of the floats becomes an
// axis of bytes, which holds `ByteBlock`s.
namespace graphkiln::cpu {

// The rows of `x`, which have `depth` floats. All products of one value share them.
Value* quantized_rows(Builder& b, Value* x, int64_t depth);

// Checks that an input holds such rows, and returns the fact of the floats that they stand for.
Fact expect_quantized_rows(Inference& rule, size_t input, int64_t depth);

}  // namespace graphkiln::cpu
