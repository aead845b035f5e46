#pragma once

#include <functional>
#include <string>

#include "ops/core/op.h"

// Operators that users declare while the program runs. They have a shape rule and no portable
// kernel. A node keeps the declaration that it was made with.
namespace graphkiln {

// Replaces any earlier declaration of this name.
void define_custom_op(std::string name, std::function<void(Inference&)> rule);
void remove_custom_op(std::string_view name);
const Op* find_custom_op(std::string_view name);
bool is_custom(const Op& op);

}  // namespace graphkiln
