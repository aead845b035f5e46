#pragma once

#include <span>

#include "runtime/segment.h"

namespace graphkiln {

// Gives each arena buffer an offset, so that buffers live at the same step never overlap unless one
// is computed in place of the other. Returns the size of the host's arena, or of the device's.
size_t plan_arena(std::span<Buffer> buffers, bool on_device = false);

}  // namespace graphkiln
