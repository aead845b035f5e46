#pragma once

#include "base/tensor/tensor.h"

namespace graphkiln {

// Converts between any two numeric or boolean types as ONNX's Cast does. Floats round to nearest
// even; with `saturate`, the float8 types clamp instead of overflowing. Integers wrap.
void convert(const Tensor& from, const Tensor& to, bool saturate = true);

// The same for `count` consecutive elements, on the calling thread.
void convert(DType source, const void* from, DType target, void* to, int64_t count,
             bool saturate = true);

// `tensor` itself if it already has that type.
Tensor converted(const Tensor& tensor, DType dtype);

}  // namespace graphkiln
