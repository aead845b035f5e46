// Running sums and products along an axis.

#include "base/system/cancellation.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/rows.h"
#include "ops/support/scalar_math.h"

namespace graphkiln {
namespace {

void infer_running(Inference& rule) {
  rule.expect(1, Integers);
  infer_same_shape(rule);
  if (const Tensor& axis = rule.in(1).constant) normalize_axis(axis.to_int(), rule.rank(0));
}

// Runs down `Lanes` neighbouring columns at once, whose elements lie `step` apart.
template <auto Combine, int Start, int Lanes, class T>
void run_down(const T* x, T* y, int64_t length, int64_t step, bool exclusive) {
  std::array<Total<T>, Lanes> totals;
  totals.fill(Start);
  if (exclusive) std::fill_n(y, Lanes, T{Start});
  const int64_t delay = exclusive ? 1 : 0;
  cancellable_for(length - delay, [&](int64_t i) {
    for (int j = 0; j < Lanes; ++j)
      totals[j] = Combine(totals[j], static_cast<Total<T>>(x[i * step + j]));
    for (int j = 0; j < Lanes; ++j) y[(i + delay) * step + j] = static_cast<T>(totals[j]);
  });
}

template <auto Combine, int Start>
void running(Call& call) {
  const bool exclusive = call.attributes.flag("exclusive");
  const bool reverse = call.attributes.flag("reverse");
  constexpr int64_t kStrip = 128;
  const AxisSplit split(call.in(0).shape, normalize_axis(call.in(1).to_int(), call.in(0).rank()));
  const int64_t strips = ceil_div(split.inner, kStrip);
  const int64_t start = reverse ? (split.length - 1) * split.inner : 0;
  const int64_t step = reverse ? -split.inner : split.inner;
  const int64_t work = 2 * split.length * std::min(kStrip, split.inner);
  dispatch_numbers(call.in(0).dtype, [&]<class T>() {
    parallel_ranges(split.outer * strips, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task / strips * split.length * split.inner + start;
        int64_t column = task % strips * kStrip;
        const int64_t last = std::min(column + kStrip, split.inner);
        const auto take = [&]<int Lanes>() {
          for (; column + Lanes <= last; column += Lanes) {
            run_down<Combine, Start, Lanes>(call.in(0).as<T>() + first + column,
                                            call.out().as<T>() + first + column, split.length, step,
                                            exclusive);
          }
        };
        take.template operator()<kStrip>();
        take.template operator()<8>();
        take.template operator()<1>();
      }
    });
  });
}

void infer_running_log_sum_exp(Inference& rule) {
  infer_same_shape(rule);
  rule.axis(0);
}

void running_log_sum_exp(Call& call) {
  dispatch_floats(call.in(0).dtype, [&]<class T>() {
    map_rows<T>(call.in(0), call.out(), only(call.axis(0)), [](auto x, auto y, int64_t) {
      double total = kLowest<double>;
      cancellable_for(std::ssize(x), [&](int64_t i) {
        total = log_add_exp<double>(total, x[i]);
        y[i] = static_cast<T>(total);
      });
    });
  });
}

Op cumulative(std::string_view name, void (*kernel)(Call&)) {
  return {.name = name,
          .inputs = {2},
          .types = Numbers,
          .flags = Widens,
          .infer = infer_running,
          .kernel = kernel};
}

const Operators registered{
    cumulative("CumSum", running<plus, 0>),
    cumulative("CumProd", running<times, 1>),
    {.name = "LogCumSumExp",
     .types = Floats,
     .flags = Widens,
     .infer = infer_running_log_sum_exp,
     .kernel = running_log_sum_exp},
};

}  // namespace
}  // namespace graphkiln
