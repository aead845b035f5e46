#pragma once

#include "backends/device/launches.h"

namespace graphkiln::device {

// Runs launches on scratch memory that is full of zeros, and returns the seconds of the fastest of
// some rounds. It stops early if they take longer than `hopeless`.
double time_launches(const Queue& queue, std::span<const Launch> launches, int rounds,
                     double hopeless);

}  // namespace graphkiln::device
