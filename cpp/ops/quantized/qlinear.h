#pragma once

#include "ops/core/builder.h"

namespace graphkiln {

// Narrow numbers that stand for (values - zero) * scale. `zero` may be null.
struct Quantized {
  Value *values, *scale, *zero;
};

// The float32 matrix product, by way of exact integer sums.
Value* scaled_product(Builder& b, const Quantized& left, const Quantized& right);

}  // namespace graphkiln
