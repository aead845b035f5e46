#pragma once

#include "base/tensor/tensor.h"

namespace graphkiln {

// MatMulNBits's zero points in float32, by column and block. Absent ones stay absent.
Tensor unpack_zero_points(const Tensor& zeros, int64_t columns, int64_t blocks, int64_t bits);

}  // namespace graphkiln
