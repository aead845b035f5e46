#pragma once

#include <algorithm>
#include <initializer_list>

#include "graph/attributes.h"

namespace graphkiln {

// A text attribute as an enumeration. `names` spells its members in order; the first is the
// default.
template <class Enum>
Enum choice(const Attributes& attributes, std::string_view attribute,
            std::initializer_list<std::string_view> names) {
  const std::string_view text = attributes.text(attribute, *names.begin());
  const auto* found = std::ranges::find(names, text);
  if (found == names.end()) fail("its ", attribute, " ", quote(text), " is unknown");
  return static_cast<Enum>(found - names.begin());
}

}  // namespace graphkiln
