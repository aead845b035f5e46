#include "backends/cpu/microkernels/bytes.h"
#include "backends/cpu/microkernels/narrow_floats.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

[[gnu::flatten]] Range range(const float* x, int64_t count) {
  Vec least{};
  Vec most{};
  Vec nans{};
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    const Vec v = load(x + i, lanes);
    least = at_most(least, v);
    most = at_least(most, v);
    nans = v == v ? nans : v;
  });
  return {fold_lanes(least, at_most), fold_lanes(most, at_least) + sum_lanes(nans)};
}

// `Step` converts one vector, or its first lanes.
template <class From, class To, auto Step>
[[gnu::flatten]] void convert(const void* from, void* to, int64_t first, int64_t count,
                              ByteScale scale) {
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    Step(static_cast<const From*>(from) + first + i, static_cast<To*>(to) + first + i, lanes,
         scale);
  });
}

template <class From, class To>
void cast(const From* x, To* y, int64_t lanes, ByteScale) {
  if (lanes == kLanes) return store(y, load(x));
  From given[kLanes] = {};
  To result[kLanes];
  __builtin_memcpy(given, x, lanes * sizeof(From));
  store(result, load(given));
  __builtin_memcpy(y, result, lanes * sizeof(To));
}

void quantize(const float* x, uint8_t* y, int64_t lanes, ByteScale s) {
  store_bytes(y, quantized(load(x, lanes) / s.scale, {s.zero}) ^ s.flip, lanes);
}

void dequantize(const uint8_t* x, float* y, int64_t lanes, ByteScale s) {
  store(y, to_floats((load_bytes(x, lanes) ^ s.flip) - s.zero) * s.scale, lanes);
}

void flip(const uint8_t* x, uint8_t* y, int64_t lanes, ByteScale) {
  store_bytes(y, load_bytes(x, lanes) ^ kSignBit, lanes);
}

template <class T, auto Widen = cast<T, float>, auto Narrow = cast<float, T>>
constexpr ConversionRoutines::Pair kPair{convert<T, float, Widen>, convert<float, T, Narrow>};

}  // namespace

template <>
ConversionRoutines built_for<ConversionRoutines, kIsa>() {
  return {kPair<Float16>, kPair<BFloat16>, kPair<uint8_t, dequantize, quantize>,
          convert<uint8_t, uint8_t, flip>, range};
}

}  // namespace graphkiln::cpu
