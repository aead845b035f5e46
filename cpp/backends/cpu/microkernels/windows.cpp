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
      const float* x = static_cast<const float*>(s.x) + (pixel * s.x_step + tap->input + c);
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
      store(static_cast<float*>(s.y) + (pixel + p) * s.channels + c,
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

template <int Width, int Stride>
[[gnu::flatten]] void slide(const Windows& windows) {
  constexpr int kPixels = 7, kInputs = (kPixels - 1) * Stride + Width;
  const Windows s = windows;
  for (int64_t pixel = 0; pixel < s.pixels; pixel += kPixels) {
    const int64_t first = s.first_inside - pixel * Stride;
    const int64_t last = s.last_inside - pixel * Stride;
    const int64_t pixels = least(kPixels, s.pixels - pixel);
    const auto channels = [&](bool is_inside) __attribute__((always_inline)) {
      for_vectors(s.channels, [&](int64_t c, int64_t lanes) {
        Vec sums[kPixels] = {};
        for (const Windows::Tap* tap = s.taps; tap != s.taps + s.tap_count; ++tap) {
          Vec weights[Width];
          GRAPHKILN_UNROLL
          for (int w = 0; w < Width; ++w)
            weights[w] = load(s.weights + tap->weight + w * s.channels + c, lanes);
          int64_t at = pixel * s.x_step + tap->input + c;
          _Pragma("GCC unroll 20") for (int i = 0; i < kInputs; ++i, at += s.channels) {
            asm("" : "+r"(at));  // or each input's address gets a register, and they spill
            if (!is_inside && (i < first || i >= last)) continue;
            const Vec x = load(static_cast<const float*>(s.x) + at, lanes);
            GRAPHKILN_UNROLL
            for (int p = 0; p < kPixels; ++p) {
              if (const int w = i - p * Stride; w >= 0 && w < Width) sums[p] += x * weights[w];
            }
          }
        }
        GRAPHKILN_UNROLL
        for (int p = 0; p < kPixels; ++p) {
          if (!is_inside && p >= pixels) break;
          store(static_cast<float*>(s.y) + (pixel + p) * s.channels + c,
                with_post_ops(sums[p], s.post_ops, pixel + p, c, lanes), lanes);
        }
      });
    };
    if (first <= 0 && last >= kInputs && pixels == kPixels) {
      channels(true);
    } else {
      channels(false);
    }
  }
}

WindowRoutines::Apply slide_for(int64_t width, int64_t stride) {
  if (stride == 2) return width == 3 ? slide<3, 2> : width == 5 ? slide<5, 2> : nullptr;
  if (stride != 1) return nullptr;
  return width == 3 ? slide<3, 1> : width == 5 ? slide<5, 1> : width == 7 ? slide<7, 1> : nullptr;
}

// Takes whole vectors of `Size` channels from `first` on, and leaves the rest to narrower ones.
template <int Size>
void maximum_of_bytes(const Windows& s, int64_t pixel, int64_t first) {
  using Bytes [[gnu::vector_size(Size)]] = uint8_t;
  for (; first + Size <= s.channels; first += Size) {
    Bytes most{};
    for (const Windows::Tap* tap = s.taps; tap != s.taps + s.tap_count; ++tap) {
      Bytes v;
      __builtin_memcpy(&v, static_cast<const char*>(s.x) + (pixel * s.x_step + tap->input + first),
                       Size);
      most = v > most ? v : most;
    }
    __builtin_memcpy(static_cast<char*>(s.y) + pixel * s.channels + first, &most, Size);
  }
  if constexpr (Size > 1) maximum_of_bytes<(Size > 16 ? 16 : 1)>(s, pixel, first);
}

}  // namespace

template <>
WindowRoutines built_for<WindowRoutines, kIsa>() {
  return {apply<Kind::Convolve>, apply<Kind::Average>, apply<Kind::Maximum>,
          [](const Windows& s) {
            for (int64_t pixel = 0; pixel < s.pixels; ++pixel)
              maximum_of_bytes<sizeof(Vec)>(s, pixel, 0);
          },
          slide_for};
}

}  // namespace graphkiln::cpu
