#pragma once

#include "optimizer/engine/rule.h"

// Finds rotary embedding, in which element i of a row's first half and of its second are a point
// that is turned by an angle. Each backend makes its own node of it.
namespace graphkiln {

// They name the tables "cos" and "sin", which have an entry for each element or for each pair.
std::vector<std::string> rotary_patterns();

// What a match of those turns, or null if it is no rotary embedding after all.
Value* rotated_value(const Match& m);

}  // namespace graphkiln
