#pragma once

#include <bitset>

#include "graph/attributes.h"

namespace graphkiln {

using AxisSet = std::bitset<kMaxRank>;

// Checks that axes, which may count from the end, are in range and distinct.
AxisSet axis_set(const Ints& axes, size_t rank);

// A Transpose's checked permutation.
Ints permutation_of(const Attributes& attributes, size_t rank);

}  // namespace graphkiln
