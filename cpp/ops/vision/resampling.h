// Where Pad and Resize take their outputs from, for backends that do the taking themselves.
#pragma once

#include "ops/core/call.h"

namespace graphkiln {

// What a Pad adds ahead of each axis. Its `axes` may be absent.
Ints leading_pads(const Tensor& pads, const Tensor& axes, size_t rank);
// Pads `x` to the shape of `y`. An absent or empty `fill` is zero.
void pad(const Attributes& attributes, const Tensor& x, const Ints& before, const Tensor& fill,
         const Tensor& y);

// For each of `length` outputs along an axis, its input, or `kOutside` for the constant.
Ints pad_sources(const Attributes& attributes, int64_t size, int64_t before, int64_t length);

// An axis that a Resize changes. Output i is the sum of weights[k][i] * input[sources[k][i]] over
// k; for nearest neighbours there is one list of sources, and no weights.
struct AxisTaps {
  size_t axis;
  std::vector<Ints> sources;
  std::vector<std::vector<double>> weights;
};

// Reads only the shapes of the data and of the result. Not for "tf_crop_and_resize".
std::vector<AxisTaps> resize_taps(const Call& call);

}  // namespace graphkiln
