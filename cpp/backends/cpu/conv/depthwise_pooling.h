#pragma once

#include "backends/cpu/conv/image_window.h"

namespace graphkiln::cpu {

// Emits a fused convolution with one filter per channel.
void emit_depthwise(Binder& binder, const ImageWindow& window, const View& bias);

}  // namespace graphkiln::cpu
