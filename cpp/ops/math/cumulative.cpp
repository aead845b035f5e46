// Running sums and products along an axis.

#include "base/simd_for.h"
#include "base/system/cancellation.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/rows.h"
#include "ops/support/scalar_math.h"
#include "ops/support/vector_routines.h"

namespace graphkiln {
namespace {

void infer_running(Inference& rule) {
  rule.expect(1, Integers);
  infer_same_shape(rule);
  if (const Tensor& axis = rule.in(1).constant) normalize_axis(axis.to_int(), rule.rank(0));
}

// Threads that share narrower strips of a row take cache lines from each other by prefetching.
constexpr int64_t kStrip = 2048;

// Runs down `width` neighbouring columns at once, whose elements lie `step` apart.
template <auto Combine, int Start, class T>
void run_down(const T* x, T* y, int64_t width, int64_t length, int64_t step, bool exclusive,
              VectorRoutines::Accumulate on_floats) {
  if (exclusive) {
    std::fill_n(y, width, T{Start});
    if (--length > 0) y += step;
  }
  const auto add = [=](Total<T>& total, int64_t at) {
    total = Combine(total, static_cast<Total<T>>(x[at]));
    y[at] = static_cast<T>(total);
  };
  if (width == 1) {
    Total<T> total = Start;
    return cancellable_for(length, [&](int64_t i) { add(total, i * step); });
  }
  alignas(64) std::array<Total<T>, kStrip> totals;
  std::fill_n(totals.begin(), width, Start);
  cancellable_for(length, [&](int64_t i) {
    if constexpr (std::is_same_v<T, float>) {
      on_floats(x + i * step, totals.data(), y + i * step, width);
    } else {
      simd_for(width, [&](int64_t j) { add(totals[j], i * step + j); });
    }
  });
}

template <auto Combine, int Start>
void running(Call& call, VectorRoutines::Accumulate on_floats) {
  const bool exclusive = call.attributes.flag("exclusive");
  const bool reverse = call.attributes.flag("reverse");
  const AxisSplit split(call.in(0).shape, normalize_axis(call.in(1).to_int(), call.in(0).rank()));
  const int64_t strips = ceil_div(split.inner, kStrip);
  const int64_t start = reverse ? (split.length - 1) * split.inner : 0;
  const int64_t step = reverse ? -split.inner : split.inner;
  const int64_t work = 2 * split.length * std::min(kStrip, split.inner);
  dispatch_numbers(call.in(0).dtype, [&]<class T>() {
    parallel_ranges(split.outer * strips, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t column = task % strips * kStrip;
        const int64_t first = task / strips * split.length * split.inner + start + column;
        run_down<Combine, Start>(call.in(0).as<T>() + first, call.out().as<T>() + first,
                                 std::min(kStrip, split.inner - column), split.length, step,
                                 exclusive, on_floats);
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
    cumulative("CumSum", portably<cum_sum>),
    cumulative("CumProd", portably<cum_prod>),
    {.name = "LogCumSumExp",
     .types = Floats,
     .flags = Widens,
     .infer = infer_running_log_sum_exp,
     .kernel = running_log_sum_exp},
};

}  // namespace

void cum_sum(Call& call, const VectorRoutines& routines) {
  running<plus, 0>(call, routines.running_sums);
}

void cum_prod(Call& call, const VectorRoutines& routines) {
  running<times, 1>(call, routines.running_products);
}

}  // namespace graphkiln
