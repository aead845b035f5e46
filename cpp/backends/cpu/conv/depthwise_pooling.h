#pragma once

#include "backends/cpu/conv/image_window.h"

namespace graphkiln::cpu {

// Emits a fused convolution with one filter per channel, of floats or of unsigned bytes. Either way
// its weights are floats. Of `result`, only the operands are given.
void emit_depthwise(Binder& binder, const ImageWindow& window, Epilogue::Result result);

}  // namespace graphkiln::cpu
