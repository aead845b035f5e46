#include "ops/support/vector_routines.h"

#include "backends/cpu/microkernels/vec.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

using Doubles [[gnu::vector_size(sizeof(Vec))]] = double;
using Longs [[gnu::vector_size(sizeof(Vec))]] = uint64_t;

template <class T>
constexpr int64_t kLanesOf = sizeof(Vec) / sizeof(T);

// The first `count` lanes. A double moves as two floats.
GRAPHKILN_INLINE Vec get(const float* from, int64_t count) { return load(from, count); }
GRAPHKILN_INLINE void put(float* to, Vec v, int64_t count) { store(to, v, count); }
GRAPHKILN_INLINE Doubles get(const double* from, int64_t count) {
  if (count == kLanesOf<double>) return load_as<Doubles>(from);
  if constexpr (kIsa == Isa::Baseline) return Doubles{*from};
  return Doubles(load(reinterpret_cast<const float*>(from), 2 * count));
}
GRAPHKILN_INLINE void put(double* to, Doubles v, int64_t count) {
  if (count == kLanesOf<double>) return store_as(to, v);
  if constexpr (kIsa == Isa::Baseline) return store_as(to, v[0]);
  store(reinterpret_cast<float*>(to), Vec(v), 2 * count);
}

// `Rows` by `Vectors` sums, with `lanes` in each vector.
template <int Rows, int Vectors, bool gaps, class T>
GRAPHKILN_INLINE void add_tile(const SmallProduct<T>& p, int64_t row, int64_t column,
                               int64_t lanes) {
  using V = decltype(get(p.right, 1));
  V sums[Rows][Vectors] = {};
  const T* left = p.left + row * p.row_step;
  const T* right = p.right + column;
  for (int64_t k = 0; k < p.depth; ++k, left += p.depth_step, right += p.right_pitch) {
    GRAPHKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const V b = get(right + v * kLanesOf<T>, lanes);
      GRAPHKILN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const T a = left[r * p.row_step];
        sums[r][v] += gaps ? (a - b) * (a - b) : a * b;
      }
    }
  }
  GRAPHKILN_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) {
    T* to = p.sums + (row + i / Vectors) * p.pitch + column + i % Vectors * kLanesOf<T>;
    put(to, get(to, lanes) + sums[i / Vectors][i % Vectors], lanes);
  }
}

template <int Rows, int Vectors, bool gaps, class T>
GRAPHKILN_INLINE void add_columns(const SmallProduct<T>& p, int64_t column, int64_t lanes) {
  int64_t row = 0;
  for (; row + Rows <= p.rows; row += Rows) add_tile<Rows, Vectors, gaps>(p, row, column, lanes);
  for (; row < p.rows; ++row) add_tile<1, Vectors, gaps>(p, row, column, lanes);
}

template <class T, bool gaps = false>
void add_terms(const SmallProduct<T>& p) {
  constexpr int kVectors = kRegisters / 8;
  int64_t column = 0;
  for (; column + kVectors * kLanesOf<T> <= p.width; column += kVectors * kLanesOf<T>)
    add_columns<4, kVectors, gaps>(p, column, kLanesOf<T>);
  for (; column < p.width; column += kLanesOf<T>)
    add_columns<8, 1, gaps>(p, column, least(kLanesOf<T>, p.width - column));
}

// Adding this leaves a small double's nearest integer in the low bits.
constexpr double kRounder = 0x1.8p52;

GRAPHKILN_INLINE Doubles power_of_two(Doubles whole) {
  return Doubles((Longs(whole + kRounder) + 1023) << 52);
}

// e^x is 2^whole * (1 + excess).
struct Exponential {
  Doubles whole, excess;
};

GRAPHKILN_INLINE Exponential exponential(Doubles x) {
  const Doubles whole = (x * 0x1.71547652b82fep0 + kRounder) - kRounder;
  // ln 2 in two parts keeps the remainder exact.
  const Doubles rest = x - whole * 0x1.62e42feep-1 - whole * 0x1.a39ef35793c76p-33;
  // Taylor's series, whose 14th term is below 5e-18.
  Doubles sum{};
  double factorial = 6227020800;
  GRAPHKILN_UNROLL
  for (int n = 13; n >= 2; --n) {
    sum = sum * rest + 1 / factorial;
    factorial /= n;
  }
  return {whole, rest + rest * rest * sum};
}

GRAPHKILN_INLINE Doubles exp(Doubles x) {
  x = x < -746 ? -746 - Doubles{} : x;
  const auto [whole, excess] = exponential(x > 710 ? 710 - Doubles{} : x);
  // Scaling in two halves reaches infinity and the subnormals.
  const Doubles half = (whole * 0.5 + kRounder) - kRounder;
  return (1 + excess) * power_of_two(half) * power_of_two(whole - half);
}

GRAPHKILN_INLINE Doubles tanh(Doubles x) {
  const Longs sign = Longs(x) >> 63 << 63;
  const auto size = Doubles(Longs(x) ^ sign);
  const auto [whole, excess] = exponential(size > 20 ? 40 - Doubles{} : 2 * size);
  const Doubles grown = excess * power_of_two(whole) + (power_of_two(whole) - 1);
  return Doubles(Longs(grown / (grown + 2)) | sign);
}

GRAPHKILN_INLINE Doubles sqrt(Doubles x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_pd(0xff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_pd(x);
#else
  return Doubles{__builtin_sqrt(x[0]), __builtin_sqrt(x[1])};
#endif
}

template <Doubles (*Function)(Doubles)>
[[gnu::flatten]] void map(const double* x, double* y, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanesOf<double>) {
    const int64_t lanes = least(kLanesOf<double>, count - i);
    put(y + i, Function(get(x + i, lanes)), lanes);
  }
}

template <bool multiplies>
void accumulate(const float* x, double* totals, float* y, int64_t count) {
  using Floats [[gnu::vector_size(sizeof(Vec) / 2)]] = float;
  const auto combine = [](auto total, auto next) {
    return multiplies ? total * next : total + next;
  };
  int64_t i = 0;
  for (; i + kLanesOf<double> <= count; i += kLanesOf<double>) {
    const Doubles total = combine(load_as<Doubles>(totals + i),
                                  __builtin_convertvector(load_as<Floats>(x + i), Doubles));
    store_as(totals + i, total);
    store_as(y + i, __builtin_convertvector(total, Floats));
  }
  for (; i < count; ++i) y[i] = static_cast<float>(totals[i] = combine(totals[i], x[i]));
}

}  // namespace

template <>
VectorRoutines built_for<VectorRoutines, kIsa>() {
  return {add_terms<float>, add_terms<double>, add_terms<double, true>, map<exp>,
          map<tanh>,        map<sqrt>,         accumulate<false>,       accumulate<true>};
}

}  // namespace graphkiln::cpu
