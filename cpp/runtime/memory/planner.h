#pragma once

#include <span>

#include "runtime/bind/segment.h"

namespace graphkiln {

// Gives each arena buffer an offset, so that buffers live at the same step never overlap unless one
// is computed in place of the other. Each has `margin` free bytes on both sides. Returns the size
// of the host's arena, or of the device's.
size_t plan_arena(std::span<Buffer> buffers, bool on_device = false, size_t margin = 0);

// The most bytes that the planned buffers hold at one step, each rounded up to `alignment`. No
// placement of them needs less.
size_t most_live_bytes(std::span<const Buffer> buffers, bool on_device, size_t alignment);

}  // namespace graphkiln
