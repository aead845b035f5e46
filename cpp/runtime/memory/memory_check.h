#pragma once

#include <span>

#include "runtime/bind/segment.h"

// The debug mode of GRAPHKILN_CHECK_MEMORY. Buffers are poisoned before their first step and after
// their last, and lie between margins that no step may change.
namespace graphkiln {

// The width of the margins that the environment asks for; zero outside the mode.
size_t margin_from_environment();

// Call these around each step, by its number. `bases` has the address of each of the segment's
// buffers.
void prepare_buffers(const Segment& segment, int now, std::span<std::byte* const> bases);
void check_buffers(const Segment& segment, int now, std::span<std::byte* const> bases);

}  // namespace graphkiln
