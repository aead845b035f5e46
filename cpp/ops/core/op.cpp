#include "ops/core/op.h"

#include <map>

#include "ops/core/custom_ops.h"

namespace graphkiln {
namespace {

std::map<std::string_view, Op>& registry() {
  // Never destroyed: other threads may still be running at exit.
  static auto& ops = *new std::map<std::string_view, Op>;
  return ops;
}

}  // namespace

Operators::Operators(std::initializer_list<Op> ops) {
  for (const Op& op : ops) {
    require(registry().emplace(op.name, op).second, op.name, " is registered twice");
  }
}

const Op* find_op(std::string_view name) {
  const auto found = registry().find(name);
  return found == registry().end() ? find_custom_op(name) : &found->second;
}

std::vector<const Op*> all_ops() {
  std::vector<const Op*> ops;
  for (const auto& entry : registry()) ops.push_back(&entry.second);
  return ops;
}

}  // namespace graphkiln
