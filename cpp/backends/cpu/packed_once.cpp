#include "backends/cpu/packed_once.h"

#include <utility>

#include "base/error.h"
#include "base/memory.h"

namespace graphkiln::cpu {
namespace {

thread_local PackingScope* innermost = nullptr;

}  // namespace

Tensor empty_weights(DType dtype, Shape shape) {
  Tensor weights{dtype, std::move(shape)};
  weights.owner = allocate_weights(weights.bytes());
  weights.data = weights.owner.get();
  return weights;
}

PackingScope::PackingScope() : outer_(std::exchange(innermost, this)) {}
PackingScope::~PackingScope() { innermost = outer_; }

std::any& PackingScope::find(const Tensor& weights, const std::string& form) {
  Entry& entry = innermost->entries_[{weights.data, cat(weights.dtype, weights.shape, form)}];
  if (entry.source.expired()) entry = {weights.owner, {}};
  return entry.packed;
}

}  // namespace graphkiln::cpu
