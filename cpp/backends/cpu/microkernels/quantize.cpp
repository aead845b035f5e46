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

// Takes whole vectors of `Size` bytes from `first` on, and leaves the rest to narrower ones.
template <int Size>
void maximum(const void* const* rows, int64_t stride, int64_t taps, uint8_t* y, int64_t count,
             int64_t first = 0) {
  using Bytes [[gnu::vector_size(Size)]] = uint8_t;
  for (; first + Size <= count; first += Size) {
    Bytes most{};
    for (int64_t tap = 0; tap < taps; ++tap) {
      Bytes v;
      __builtin_memcpy(&v, static_cast<const uint8_t*>(rows[tap * stride]) + first, Size);
      most = v > most ? v : most;
    }
    __builtin_memcpy(y + first, &most, Size);
  }
  if constexpr (Size > 1) maximum<(Size > 16 ? 16 : 1)>(rows, stride, taps, y, count, first);
}

}  // namespace

template <>
QuantizeRoutines QuantizeRoutines::built_for<kIsa>() {
  return {cpu::range, cpu::quantize, cpu::dequantize, cpu::flip,
          [](const void* const* rows, int64_t stride, int64_t taps, uint8_t* y, int64_t count) {
            cpu::maximum<sizeof(Vec)>(rows, stride, taps, y, count);
          }};
}

}  // namespace graphkiln::cpu
