#include "backends/cpu/simd/halves.h"

#include "backends/cpu/simd/vec.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace graphkiln::cpu {

using namespace GRAPHKILN_ISA;

#if defined(__AVX2__) || defined(__aarch64__)
namespace {

GRAPHKILN_INLINE Vec widened(HalfVec v) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(v));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(v));
#else
  return vcvt_f32_f16(float16x4_t(v));
#endif
}

GRAPHKILN_INLINE HalfVec narrowed(Vec v) {
#if defined(__AVX512F__)
  return HalfVec(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return HalfVec(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  return HalfVec(vcvt_f16_f32(v));
#endif
}

[[gnu::flatten]] void widen(const void* from, void* to, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    HalfVec halves{};
    __builtin_memcpy(&halves, static_cast<const uint16_t*>(from) + i, lanes * sizeof(uint16_t));
    store(static_cast<float*>(to) + i, widened(halves), lanes);
  });
}

[[gnu::flatten]] void narrow(const void* from, void* to, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    const HalfVec halves = narrowed(load(static_cast<const float*>(from) + i, lanes));
    __builtin_memcpy(static_cast<uint16_t*>(to) + i, &halves, lanes * sizeof(uint16_t));
  });
}

}  // namespace

template <>
HalfRoutines HalfRoutines::built_for<kIsa>() {
  return {cpu::widen, cpu::narrow};
}
#else
template <>
HalfRoutines HalfRoutines::built_for<kIsa>() {
  return {};
}
#endif

}  // namespace graphkiln::cpu
