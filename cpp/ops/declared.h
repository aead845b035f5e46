#pragma once

#include <functional>
#include <string>

#include "ops/op.h"

// Operators that users declare while the program runs. They have a shape rule and no portable
// kernel. A node keeps the declaration that it was made with.
namespace graphkiln {

// Replaces any earlier declaration of this name.
void declare_op(std::string name, std::function<void(Inference&)> rule);
void withdraw_op(std::string_view name);
const Op* find_declared_op(std::string_view name);
bool is_declared(const Op& op);

}  // namespace graphkiln
