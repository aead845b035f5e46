#pragma once

#include "base/tensor/tensor.h"

namespace graphkiln {

// Writes numbers in plain notation, with the fewest digits that read back the same.
void format_numbers(const Tensor& numbers, const Tensor& strings);

// Reads numbers into a type from which they convert to `target` without further loss.
Tensor parse_numbers(const Tensor& strings, DType target);

}  // namespace graphkiln
