#include "graph/fact.h"

namespace graphkiln {

Fact Fact::of(Tensor constant) {
  Fact fact{.dtype = constant.dtype, .shape = to_dims(constant.shape)};
  const bool indices = fact.dtype == DType::Int64 || fact.dtype == DType::Int32;
  if (indices && constant.count() <= kMostElements) fact.elements = to_dims(constant.to_ints());
  fact.constant = std::move(constant);
  return fact;
}

}  // namespace graphkiln
