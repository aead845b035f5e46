#pragma once

#include "optimizer/engine/rule.h"

// Exporters spell a normalization out in the model's type, but float16 holds no square of a number
// over 255. The CPU computes such regions in float32, where a device rounds after each node.
namespace graphkiln::device {

// These make an RMSNormalization, which keeps its sums in float32.
std::vector<Rule> rms_norm_rules();
// For what those leave: these compute any root of a sum of squares in float32.
std::vector<Rule> wide_square_rules();

}  // namespace graphkiln::device
