#pragma once

#include "backends/cpu/conv/image_window.h"

namespace graphkiln::cpu {

// Whether each group has as many filters as channels, and so few that they share a vector.
bool has_small_groups(const Shape& weights, int64_t groups);

// Emits a fused convolution with one filter per channel, of floats or of unsigned bytes. Either way
// its weights are floats. Constant ones may also be for small groups of floats. Of `result`, only
// the operands are given.
void emit_depthwise(Binder& binder, const ImageWindow& window, Epilogue::Result result);

}  // namespace graphkiln::cpu
