#include "backends/cpu/microkernels/bytes.h"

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

[[gnu::flatten]] void quantize(const float* x, float scale, int zero, int flip, uint8_t* y,
                               int64_t count) {
  const Quantization quantization{zero};
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    store_bytes(y + i, quantized(load(x + i, lanes) / scale, quantization) ^ flip, lanes);
  });
}

[[gnu::flatten]] void dequantize(const uint8_t* x, float scale, int zero, int flip, float* y,
                                 int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    store(y + i, to_floats((load_bytes(x + i, lanes) ^ flip) - zero) * scale, lanes);
  });
}

[[gnu::flatten]] void flip(const uint8_t* x, uint8_t* y, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    store_bytes(y + i, load_bytes(x + i, lanes) ^ kSignBit, lanes);
  });
}

}  // namespace

template <>
QuantizeRoutines QuantizeRoutines::built_for<kIsa>() {
  return {cpu::range, cpu::quantize, cpu::dequantize, cpu::flip};
}

}  // namespace graphkiln::cpu
