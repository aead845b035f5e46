#include "backends/cpu/weight_cache.h"

#include <utility>

#include "base/system/memory.h"

namespace graphkiln::cpu {
namespace {

thread_local WeightCache* innermost = nullptr;

}  // namespace

Tensor empty_weights(DType dtype, Shape shape) {
  Tensor weights{dtype, std::move(shape)};
  weights.owner = allocate_weights(weights.bytes());
  weights.data = weights.owner.get();
  return weights;
}

WeightCache::WeightCache(bool decodes)
    : decodes_(decodes), outer_(std::exchange(innermost, this)) {}
WeightCache::~WeightCache() { innermost = outer_; }

bool WeightCache::is_for_decoding() { return innermost->decodes_; }

Tensor WeightCache::once(std::initializer_list<Tensor> sources, std::string form,
                         FunctionRef<Tensor()> pack) {
  for (const Tensor& source : sources)
    form += cat(" ", reinterpret_cast<uintptr_t>(source.data), source.dtype, source.shape);
  Entry& entry = innermost->entries_[form];
  if (entry.packed && std::ranges::none_of(entry.sources, &std::weak_ptr<void>::expired))
    return entry.packed;
  entry = {.packed = pack()};
  for (const Tensor& source : sources) {
    if (!source) continue;
    entry.sources.push_back(source.owner);
    release_pages(source.owner, source.data, source.bytes());
  }
  return entry.packed;
}

}  // namespace graphkiln::cpu
