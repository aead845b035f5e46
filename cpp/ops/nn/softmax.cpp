// Softmax and its relatives.

#include "base/system/cancellation.h"
#include "base/tensor/copy.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/rows.h"
#include "ops/support/scalar_math.h"

namespace graphkiln {
namespace {

// Writes exp(x - top) for the largest element `top`. Returns that, and by how much the sum exceeds
// the 1 of `top` itself, which would swamp a small excess.
template <class T>
std::pair<T, double> exponentiate(std::span<const T> x, std::span<T> y) {
  T top = kLowest<T>;
  cancellable_for(std::ssize(x), [&](int64_t i) { top = larger(top, x[i]); });
  double lesser = 0;
  int64_t ones = 0;
  cancellable_for(std::ssize(x), [&](int64_t i) {
    y[i] = std::exp(x[i] - top);
    ones += y[i] == 1 ? 1 : 0;
    lesser += y[i] == 1 ? 0 : y[i];
  });
  return {top, static_cast<double>(ones - 1) + lesser};
}

constexpr auto softmax = []<class T>(std::span<const T> x, std::span<T> y, int64_t) {
  const auto total = static_cast<T>(1 + exponentiate(x, y).second);
  cancellable_for(std::ssize(y), [=](int64_t i) { y[i] /= total; });
};

constexpr auto log_softmax = []<class T>(std::span<const T> x, std::span<T> y, int64_t) {
  const auto [top, excess] = exponentiate(x, y);
  const auto shift = static_cast<T>(std::log1p(excess));
  cancellable_for(std::ssize(y), [=](int64_t i) { y[i] = x[i] - top - shift; });
};

constexpr auto hardmax = []<class T>(std::span<const T> x, std::span<T> y, int64_t) {
  int64_t first = 0;
  T top = x[0];
  // Few blocks hold a new maximum, and the others are ruled out with vector instructions.
  constexpr int64_t kBlock = 16;
  cancellable_for(ceil_div(std::ssize(x), kBlock), [&](int64_t block) {
    const auto part = x.subspan(block * kBlock, std::min(kBlock, std::ssize(x) - block * kBlock));
    if (std::ssize(part) == kBlock) {
      int above = 0;
      for (int64_t i = 0; i < kBlock; ++i) above += part[i] > top;
      if (above == 0) return;
    }
    for (const T& value : part) {
      if (value > top) top = x[first = &value - x.data()];
    }
  });
  zero_elements(dtype_of<T>, y.data(), std::ssize(y));
  y[first] = 1;
};

void infer_along_axis(Inference& rule) {
  infer_same_shape(rule);
  rule.axis(-1);
}

template <auto Function>
Op along_axis(std::string_view name) {
  const auto kernel = [](Call& call) {
    dispatch_floats(call.in(0).dtype, [&]<class T>() {
      map_rows<T>(call.in(0), call.out(), only(call.axis(-1)), decltype(Function){});
    });
  };
  return {
      .name = name, .types = Floats, .flags = Widens, .infer = infer_along_axis, .kernel = kernel};
}

const Operators registered{
    along_axis<softmax>("Softmax"),
    along_axis<log_softmax>("LogSoftmax"),
    along_axis<hardmax>("Hardmax"),
};

}  // namespace
}  // namespace graphkiln
