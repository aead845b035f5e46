// Where Pad and Resize take their outputs from, for backends that do the taking themselves.
#pragma once

#include "ops/core/call.h"

namespace graphkiln {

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
