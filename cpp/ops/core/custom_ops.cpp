#include "ops/core/custom_ops.h"

#include <list>
#include <map>

#include "base/system/fork.h"
#include "ops/core/inference.h"

namespace graphkiln {
namespace {

struct CustomOp : Op {
  std::string own_name;
  std::function<void(Inference&)> rule;
};

struct Declarations {
  Mutex mutex;              // no fork interrupts a change, since both hold Python's lock
  std::list<CustomOp> all;  // nodes may point to any of them
  std::map<std::string_view, const Op*> current;
};

// Never destroyed, since the rules may belong to an interpreter that has ended by then.
Declarations& declarations = *new Declarations;

void infer_custom(Inference& rule) { static_cast<const CustomOp*>(rule.node.op)->rule(rule); }

}  // namespace

void define_custom_op(std::string name, std::function<void(Inference&)> rule) {
  auto& [mutex, all, current] = declarations;
  const std::scoped_lock lock(mutex);
  // Nothing says that equal inputs give equal results.
  const Op entry{
      .inputs = {0, kMany}, .outputs = {1, kMany}, .flags = Random, .infer = infer_custom};
  CustomOp& op = all.emplace_back(CustomOp{entry, std::move(name), std::move(rule)});
  op.name = op.own_name;
  current[op.name] = &op;
}

bool is_custom(const Op& op) { return op.infer == infer_custom; }

void remove_custom_op(std::string_view name) {
  const std::scoped_lock lock(declarations.mutex);
  declarations.current.erase(name);
}

const Op* find_custom_op(std::string_view name) {
  auto& [mutex, all, current] = declarations;
  const std::scoped_lock lock(mutex);
  const auto found = current.find(name);
  return found != current.end() ? found->second : nullptr;
}

}  // namespace graphkiln
