// Operations on single numbers, defined for all operands: integers wrap, and NaN spreads.

#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace graphkiln {

// The type whose arithmetic gives T's results without overflow being undefined.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

// The type in which to add up many numbers.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;

// The ends of a type's range, infinite where it has infinities.
template <class T>
inline constexpr T kHighest = std::numeric_limits<T>::max();
template <std::floating_point T>
inline constexpr T kHighest<T> = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kLowest = std::numeric_limits<T>::min();
template <std::floating_point T>
inline constexpr T kLowest<T> = -kHighest<T>;

inline constexpr auto plus = []<class T>(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); };
inline constexpr auto minus = []<class T>(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); };
inline constexpr auto times = []<class T>(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); };
inline constexpr auto negated = []<class T>(T x) { return T(-Wrapping<T>(x)); };
inline constexpr auto magnitude = []<class T>(T x) {
  if constexpr (std::is_integral_v<T>) {
    return x > 0 ? x : negated(x);
  } else {
    return std::abs(x);
  }
};

template <class T>
bool is_nan(T x) {
  if constexpr (std::is_integral_v<T>) {
    return false;
  } else {
    return std::isnan(x);
  }
}

inline constexpr auto larger = []<class T>(T a, T b) { return is_nan(b) ? b : std::max(a, b); };
inline constexpr auto smaller = []<class T>(T a, T b) { return is_nan(b) ? b : std::min(a, b); };

// log(exp(a) + exp(b)), without overflow.
template <class T>
T log_add_exp(T a, T b) {
  const T top = larger(a, b);
  return std::isfinite(top) ? top + std::log1p(std::exp(-std::abs(a - b))) : top;
}

}  // namespace graphkiln
