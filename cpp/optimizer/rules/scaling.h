#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/tensor/tensor.h"

namespace graphkiln {

// Whether weights can take in factors that follow them. A product that overflowed would make NaN
// of every zero that it meets, and narrow types round too coarsely.
inline bool can_absorb(const Tensor& weights, const Tensor& factors) {
  double largest = 0;
  for (const double factor : factors.to_doubles()) {
    if (!std::isfinite(factor)) return false;
    largest = std::max(largest, std::abs(factor));
  }
  const auto fits = [&]<class T>() {
    if (largest <= 1) return true;
    const auto most = static_cast<T>(std::numeric_limits<T>::max() / 2 / largest);
    // A count is vectorized, where a search is not.
    return std::ranges::count_if(weights.span<T>(), [=](T w) { return std::abs(w) > most; }) == 0;
  };
  if (weights.dtype == DType::Float32) return fits.template operator()<float>();
  return weights.dtype == DType::Float64 && fits.template operator()<double>();
}

}  // namespace graphkiln
