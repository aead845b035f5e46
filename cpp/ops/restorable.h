#pragma once

#include <initializer_list>
#include <set>
#include <string_view>

namespace graphkiln {

// The backends' own operators that a .kiln file's plan may hold. Such a file is untrusted, so their
// shape rules check every attribute, type and packed size. A static `Restorable` lists some.
inline std::set<std::string_view>& restorable_ops() {
  static std::set<std::string_view> types{"graphkiln.Fail"};
  return types;
}

struct Restorable {
  Restorable(std::initializer_list<std::string_view> types) { restorable_ops().insert(types); }
};

}  // namespace graphkiln
