#include "backends/cpu/microkernels/windows.h"

#include <type_traits>

#include "backends/cpu/microkernels/bytes.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

GRAPHKILN_INLINE IntVec lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return IntVec{I...};
  }(std::make_integer_sequence<int, kLanes>());
}

GRAPHKILN_INLINE Vec permuted(Vec x, IntVec lanes) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(lanes), x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, __m256i(lanes));
#else
  return Vec{x[lanes[0]], x[lanes[1]], x[lanes[2]], x[lanes[3]]};
#endif
}

enum class Kind : uint8_t { Convolve, Average, Maximum };

// Stands for floats whose channels are mixed within small groups.
struct Grouped {
  float value;
};

// Bytes less their zero point are exact in float32, and so are short sums of their products.
template <class T>
GRAPHKILN_INLINE Vec input(const Windows& s, int64_t at, int64_t lanes, IntVec partners) {
  if constexpr (sizeof(T) == 1)
    return to_floats(load_bytes(static_cast<const uint8_t*>(s.x) + at, lanes) - s.post_ops.a_zero);
  const Vec x = load(static_cast<const float*>(s.x) + at, lanes);
  return std::is_same_v<T, Grouped> ? permuted(x, partners) : x;
}

// Calls `body(offset in the input, offset in the weights, the lane that each lane reads)`.
template <class T>
GRAPHKILN_INLINE void for_each_tap(const Windows& s, auto body) {
  for (int set = 0; set < (std::is_same_v<T, Grouped> ? s.group_size : 1); ++set) {
    for (const Windows::Tap* tap = s.taps; tap != s.taps + s.tap_count; ++tap)
      body(tap->input, set * s.weights_per_set + tap->weight, lane_numbers() ^ set);
  }
}

template <class T>
GRAPHKILN_INLINE void output(const Windows& s, Vec sum, int64_t pixel, int64_t c, int64_t lanes) {
  store((sizeof(T) == 1 ? s.sums : static_cast<float*>(s.y)) + pixel * s.channels + c,
        sizeof(T) == 1 ? sum : with_post_ops(sum, s.post_ops, pixel, c, lanes), lanes);
}

[[gnu::noinline, gnu::flatten]] void store_byte_sums(const Windows& windows) {
  const Windows s = windows;
  store_integer_sums(s.post_ops, s.y, s.channels, {0, s.pixels, 0, s.channels}, [&](int64_t c) {
    return IntegerSums{
        WordVec{}, [&s, sums = s.sums + c](int64_t pixel) {
          return WordVec(__builtin_convertvector(load(sums + pixel * s.channels), IntVec));
        }};
  });
}

template <Kind kind, int Pixels, class T>
GRAPHKILN_INLINE void apply_to_pixels(const Windows& s, int64_t pixel) {
  for_vectors(s.channels, [&](int64_t c, int64_t lanes) {
    Vec results[Pixels];
    GRAPHKILN_UNROLL
    for (Vec& result : results) result = splat(kind == Kind::Maximum ? -INFINITY : 0);
    for_each_tap<T>(s, [&](int64_t start, int64_t filter,
                           IntVec partners) __attribute__((always_inline)) {
      const int64_t at = pixel * s.x_step + start + c;
      const Vec weight = kind == Kind::Convolve ? load(s.weights + filter + c, lanes) : splat(1);
      GRAPHKILN_UNROLL
      for (int p = 0; p < Pixels; ++p) {
        const Vec value = input<T>(s, at + p * s.x_step, lanes, partners);
        results[p] =
            kind == Kind::Maximum ? larger(results[p], value) : results[p] + value * weight;
      }
    });
    GRAPHKILN_UNROLL
    for (int p = 0; p < Pixels; ++p) {
      const Vec result = kind == Kind::Average ? results[p] / s.divisor : results[p];
      output<T>(s, result, pixel + p, c, lanes);
    }
  });
}

template <Kind kind, class T = float>
[[gnu::flatten]] void apply(const Windows& windows) {
  const Windows s = windows;
  int64_t pixel = 0;
  for (; pixel + 8 <= s.pixels; pixel += 8) apply_to_pixels<kind, 8, T>(s, pixel);
  for (; pixel + 3 <= s.pixels; pixel += 3) apply_to_pixels<kind, 3, T>(s, pixel);
  for (; pixel < s.pixels; ++pixel) apply_to_pixels<kind, 1, T>(s, pixel);
  if (sizeof(T) == 1) store_byte_sums(windows);
}

template <class T, int Width, int Stride>
[[gnu::flatten]] void slide(const Windows& windows) {
  constexpr int kPixels = 7, kInputs = (kPixels - 1) * Stride + Width;
  const Windows s = windows;
  const bool requantizes = sizeof(T) == 1 && only_requantizes(s.post_ops, s.channels);
  const Quantization own = requantizes ? s.post_ops.requantization->own : Quantization{};
  for (int64_t pixel = 0; pixel < s.pixels; pixel += kPixels) {
    const int64_t first = s.first_inside - pixel * Stride;
    const int64_t last = s.last_inside - pixel * Stride;
    const int64_t pixels = least(kPixels, s.pixels - pixel);
    const auto channels = [&](bool is_inside) __attribute__((always_inline)) {
      for_vectors(s.channels, [&](int64_t c, int64_t lanes) {
        Vec sums[kPixels] = {};
        for_each_tap<T>(
            s, [&](int64_t start, int64_t filter, IntVec partners) __attribute__((always_inline)) {
              Vec weights[Width];
              GRAPHKILN_UNROLL
              for (int w = 0; w < Width; ++w)
                weights[w] = load(s.weights + filter + w * s.channels + c, lanes);
              int64_t at = pixel * s.x_step + start + c;
              _Pragma("GCC unroll 20") for (int i = 0; i < kInputs; ++i, at += s.channels) {
                asm("" : "+r"(at));  // or each input's address gets a register, and they spill
                if (!is_inside && (i < first || i >= last)) continue;
                const Vec x = input<T>(s, at, lanes, partners);
                GRAPHKILN_UNROLL
                for (int p = 0; p < kPixels; ++p) {
                  if (const int w = i - p * Stride; w >= 0 && w < Width) sums[p] += x * weights[w];
                }
              }
            });
        if (requantizes) {
          const auto offset = WordVec(load_if(s.post_ops.offsets, c, kLanes));
          const Vec scale = load_if(s.post_ops.scales, c, kLanes);
          const Vec bias = load_if(s.post_ops.bias, c, kLanes);
          // Pixels beyond the end go where they do no harm.
          const auto place = [&](int p) {
            return is_inside || p < pixels
                       ? static_cast<uint8_t*>(s.y) + (pixel + p) * s.channels + c
                       : reinterpret_cast<uint8_t*>(s.sums);
          };
          const auto steps = [&](int p) {
            return to_floats(IntVec(WordVec(__builtin_convertvector(sums[p], IntVec)) + offset)) *
                       scale +
                   bias;
          };
          return store_quantized<kPixels>(place, steps, own);
        }
        GRAPHKILN_UNROLL
        for (int p = 0; p < kPixels; ++p) {
          if (!is_inside && p >= pixels) break;
          output<T>(s, sums[p], pixel + p, c, lanes);
        }
      });
    };
    if (first <= 0 && last >= kInputs && pixels == kPixels) {
      channels(true);
    } else {
      channels(false);
    }
  }
  if (sizeof(T) == 1 && !requantizes) store_byte_sums(windows);
}

#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool kIsRare = true;  // a processor that does not repay the time to compile more
#else
constexpr bool kIsRare = false;
#endif

template <class T>
WindowRoutines::Apply slide_for(int64_t width, int64_t stride) {
  constexpr int kWidest = std::is_same_v<T, float> ? 7 : kIsRare ? 0 : sizeof(T) == 1 ? 5 : 3;
  if constexpr (kWidest >= 3) {
    if (width == 3 && stride <= 2) return stride == 1 ? slide<T, 3, 1> : slide<T, 3, 2>;
  }
  if constexpr (kWidest >= 5) {
    if (width == 5 && stride <= 2) return stride == 1 ? slide<T, 5, 1> : slide<T, 5, 2>;
  }
  if constexpr (kWidest >= 7) {
    if (width == 7 && stride == 1) return slide<T, 7, 1>;
  }
  return nullptr;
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
  return {apply<Kind::Average>,
          apply<Kind::Maximum>,
          [](const Windows& s) {
            for (int64_t pixel = 0; pixel < s.pixels; ++pixel)
              maximum_of_bytes<sizeof(Vec)>(s, pixel, 0);
          },
          {apply<Kind::Convolve>, slide_for<float>},
          {apply<Kind::Convolve, uint8_t>, slide_for<uint8_t>},
          {apply<Kind::Convolve, Grouped>, slide_for<Grouped>}};
}

}  // namespace graphkiln::cpu
