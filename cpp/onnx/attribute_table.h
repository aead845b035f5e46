#pragma once

#include <span>
#include <string_view>

namespace graphkiln {

// An operator's attributes, with spaces between them. "axes<18" is in the opsets before 18,
// "dilations>=19" in those from 19 on, and "pads>=2<11" has both bounds. A last "*" allows strays.
// A letter after a colon is the type: int, float, string or tensor, and a capital for a list.
struct AttributeRow {
  std::string_view type, attributes;
};

// Sorted by type. An operator without attributes has no row.
std::span<const AttributeRow> attribute_table();

}  // namespace graphkiln
