#include "ops/support/vector_routines.h"

#include <algorithm>
#include <cmath>

#include "base/simd_for.h"
#include "ops/support/panel.h"

namespace graphkiln {
namespace {

template <class Function>
constexpr VectorRoutines::Map map(Function) {
  return [](const double* x, double* y, int64_t count) {
    std::transform(x, x + count, y, Function());
  };
}

template <class Combine>
void accumulate(const float* x, double* totals, float* y, int64_t count) {
  simd_for(count,
           [=](int64_t i) { y[i] = static_cast<float>(totals[i] = Combine()(totals[i], x[i])); });
}

constexpr auto squared_gap = [](double a, double b) { return (a - b) * (a - b); };

}  // namespace

constinit const VectorRoutines kPortableRoutines{
    add_terms<float>,
    add_terms<double>,
    add_terms<double, decltype(squared_gap)>,
    map([](double x) { return std::exp(x); }),
    map([](double x) { return std::tanh(x); }),
    map([](double x) { return std::sqrt(x); }),
    accumulate<std::plus<double>>,
    accumulate<std::multiplies<double>>,
};

}  // namespace graphkiln
