#pragma once

#include "base/tensor/dtype.h"

namespace graphkiln {

// Floating-point types of 16 bits or fewer.
void decode_minifloats(DType dtype, const void* from, double* to, int64_t count);
void encode_minifloats(DType dtype, const double* from, void* to, int64_t count, bool saturate);

}  // namespace graphkiln
