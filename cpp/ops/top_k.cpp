// The largest or smallest elements along an axis.

#include <numeric>

#include "ops/call.h"
#include "ops/inference.h"
#include "ops/rows.h"
#include "ops/scalar_math.h"

namespace graphkiln {
namespace {

void infer_top_k(Inference& rule) {
  rule.set_type(1, DType::Int64);
  Dims shape = rule.shape(0);
  const size_t axis = rule.axis(-1);
  const Dims k = rule.elements(1);
  require(k.size() == 1, "k must be one number");
  const bool numbers = k[0].is_constant() && shape[axis].is_constant();
  require(!numbers || (k[0].value() >= 0 && k[0].value() <= shape[axis].value()), "cannot take ",
          k[0], " of ", shape[axis], " elements");
  shape[axis] = k[0];
  for (const size_t output : {0, 1}) rule.set_shape(output, shape);
}

// All positions, of which the first `k` are in order.
Ints leading(int64_t count, int64_t k, FunctionRef<bool(int64_t, int64_t)> precedes) {
  Ints order(count);
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + k, order.end(), precedes);
  return order;
}

// NaN is larger than every number, and ties go to the earlier element.
void top_k(Call& call) {
  const size_t axis = call.axis(-1);
  const bool largest = call.attributes.flag("largest", true);
  const Tensor& output = call.out();
  const Tensor indices =
      call.output_count() > 1 ? call.out(1) : Tensor::empty(DType::Int64, output.shape);
  const Rows positions = Rows::writing(indices, only(axis));
  dispatch_numbers(output.dtype, [&]<class T>() {
    map_rows<T>(call.in(0), output, only(axis), [&](auto x, auto y, int64_t row) {
      const Ints order = leading(std::ssize(x), std::ssize(y), [&](int64_t a, int64_t b) {
        if (x[a] == x[b] || (is_nan(x[a]) && is_nan(x[b]))) return a < b;
        return (x[a] > x[b] || is_nan(x[a])) == largest;
      });
      for (size_t i = 0; i < y.size(); ++i) y[i] = x[order[i]];
      std::copy_n(order.begin(), y.size(), positions.row<int64_t>(row).begin());
    });
  });
  positions.store();
}

const Operators registered{
    {.name = "TopK",
     .inputs = {2},
     .outputs = {1, 2},
     .types = Numbers,
     .flags = Widens,
     .infer = infer_top_k,
     .kernel = top_k},
};

}  // namespace
}  // namespace graphkiln
