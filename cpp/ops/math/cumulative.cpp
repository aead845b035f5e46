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

template <auto Combine, int Start>
void running(Call& call) {
  const bool exclusive = call.attributes.flag("exclusive");
  const bool reverse = call.attributes.flag("reverse");
  const size_t axis = normalize_axis(call.in(1).to_int(), call.in(0).rank());
  dispatch_numbers(call.in(0).dtype, [&]<class T>() {
    map_rows<T>(call.in(0), call.out(), only(axis), [&](auto x, auto y, int64_t) {
      Total<T> total = Start;
      cancellable_for(std::ssize(x), [&](int64_t step) {
        const size_t i = reverse ? x.size() - 1 - step : step;
        const Total<T> next = Combine(total, static_cast<Total<T>>(x[i]));
        y[i] = static_cast<T>(exclusive ? total : next);
        total = next;
      });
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
