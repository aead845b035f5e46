#include "backends/cpu/microkernels/float16.h"

#include "backends/cpu/microkernels/narrow_floats.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

template <class From, class To>
[[gnu::flatten]] void cast(const void* from, void* to, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    const From* source = static_cast<const From*>(from) + i;
    if (lanes == kLanes) return store(static_cast<To*>(to) + i, load(source));
    From given[kLanes] = {};
    To result[kLanes];
    __builtin_memcpy(given, source, lanes * sizeof(From));
    store(result, load(given));
    __builtin_memcpy(static_cast<To*>(to) + i, result, lanes * sizeof(To));
  });
}

}  // namespace

template <>
Float16Routines Float16Routines::built_for<kIsa>() {
  return {{cast<Float16, float>, cast<float, Float16>},
          {cast<BFloat16, float>, cast<float, BFloat16>}};
}

}  // namespace graphkiln::cpu
