#include "ops/support/symbolic.h"

namespace graphkiln {

std::optional<Dims> broadcast_elements(Inference& rule, size_t input) {
  const auto& elements = rule.in(input).elements;
  const auto shape = rule.out().concrete_shape();
  if (!elements || !shape || count_of(*shape) > Fact::kMostElements) return std::nullopt;
  if (elements->size() == 1) return Dims(count_of(*shape), elements->front());
  return std::ssize(*elements) == count_of(*shape) ? elements : std::nullopt;
}

void combine_elements(Inference& rule, FunctionRef<Dim(const Dim&, const Dim&)> function) {
  // Constants are left to the kernel, which wraps where a size would overflow.
  if (rule.in(0).constant && rule.in(1).constant) return;
  auto left = broadcast_elements(rule, 0);
  const auto right = broadcast_elements(rule, 1);
  if (!left || !right) return;
  // Symbols cannot wrap, so they do not meet numbers of over 32 bits.
  const auto huge = [](const Dim& dim) {
    return dim.is_constant() && (dim.value() > INT32_MAX || dim.value() < -INT32_MAX);
  };
  for (size_t i = 0; i < left->size(); ++i) {
    Dim& dim = (*left)[i];
    dim = huge(dim) || huge((*right)[i]) ? Dim::unknown_integer() : function(dim, (*right)[i]);
    if (huge(dim)) dim = Dim::unknown_integer();
  }
  rule.out().elements = std::move(left);
}

}  // namespace graphkiln
