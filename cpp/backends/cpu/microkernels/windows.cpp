#include "backends/cpu/microkernels/windows.h"

#include "backends/cpu/microkernels/vec.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

enum class Kind : uint8_t { Convolve, Average, Maximum };

template <Kind kind, int Pixels>
GRAPHKILN_INLINE void apply_to_pixels(const Windows& s, int64_t pixel) {
  for_vectors(s.channels, [&](int64_t c, int64_t lanes) {
    Vec results[Pixels];
    GRAPHKILN_UNROLL
    for (Vec& result : results) result = splat(kind == Kind::Maximum ? -INFINITY : 0);
    for (const Windows::Tap* tap = s.taps; tap != s.taps + s.tap_count; ++tap) {
      const float* x = s.x + (pixel * s.x_step + tap->input + c);
      const Vec weight =
          kind == Kind::Convolve ? load(s.weights + tap->weight + c, lanes) : splat(1);
      GRAPHKILN_UNROLL
      for (int p = 0; p < Pixels; ++p) {
        const Vec value = load(x + p * s.x_step, lanes);
        results[p] =
            kind == Kind::Maximum ? larger(results[p], value) : results[p] + value * weight;
      }
    }
    GRAPHKILN_UNROLL
    for (int p = 0; p < Pixels; ++p) {
      const Vec result = kind == Kind::Average ? results[p] / s.divisor : results[p];
      store(s.y + (pixel + p) * s.y_step + c,
            with_post_ops(result, s.post_ops, pixel + p, c, lanes), lanes);
    }
  });
}

template <Kind kind>
[[gnu::flatten]] void apply(const Windows& windows) {
  const Windows s = windows;
  int64_t pixel = 0;
  for (; pixel + 8 <= s.pixels; pixel += 8) apply_to_pixels<kind, 8>(s, pixel);
  for (; pixel + 3 <= s.pixels; pixel += 3) apply_to_pixels<kind, 3>(s, pixel);
  for (; pixel < s.pixels; ++pixel) apply_to_pixels<kind, 1>(s, pixel);
}

}  // namespace

template <>
WindowRoutines WindowRoutines::built_for<kIsa>() {
  return {apply<Kind::Convolve>, apply<Kind::Average>, apply<Kind::Maximum>};
}

}  // namespace graphkiln::cpu
