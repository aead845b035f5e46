#pragma once

#include "ops/core/inference.h"

namespace graphkiln {

// The shape of a first input that has a batch, channels and at least one spatial axis.
const Dims& image_shape(Inference& rule);

// Checks the shape of an input, unless it is left out.
void expect_shape(Inference& rule, size_t input, const Dims& expected);

// Checks axes as `axis_set` does, and returns them in their order, counted from the start.
Ints normalized_axes(Ints axes, size_t rank);
// The same for the attribute "axes", which lists them all by default.
Ints listed_axes(const Attributes& attributes, size_t rank);

}  // namespace graphkiln
