// The largest or smallest elements along an axis.

#include <array>

#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/rows.h"

#include "base/system/cancellation.h"
#include "ops/support/scratch.h"
#include "ops/tensor/sorting.h"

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

// Calls `offer(i)`, in order, at least for each element from `first` on that beats `bar`, which
// that may raise. Few do, so whole blocks are ruled out with vector instructions.
template <class T>
void sift(std::span<const T> x, int64_t first, bool largest, const T& bar, auto offer) {
  constexpr int64_t kBlock = 16;
  const int64_t blocks = (std::ssize(x) - first) / kBlock;
  cancellable_for(blocks, [&](int64_t block) {
    const int64_t begin = first + block * kBlock;
    int beaten = 0;
    if (largest) {
      for (int64_t i = 0; i < kBlock; ++i) beaten += x[begin + i] <= bar;
    } else {
      for (int64_t i = 0; i < kBlock; ++i) beaten += x[begin + i] >= bar;
    }
    for (int64_t i = 0; i < kBlock && beaten < kBlock; ++i) offer(begin + i);
  });
  for (int64_t i = first + blocks * kBlock; i < std::ssize(x); ++i) {
    if (!(largest ? x[i] <= bar : x[i] >= bar)) offer(i);
  }
}

// A long row's best go into a list that is cut back to `k` whenever it has this many.
int64_t room_for(int64_t k, int64_t length) { return std::min(4 * k, length); }

// NaN is larger than every number, and ties go to the earlier element.
template <class T>
void select_row(std::span<const T> x, bool largest, std::span<T> y, int64_t* positions) {
  const int64_t k = std::ssize(y);
  const uint64_t flip = largest ? UINT64_MAX : 0;
  const auto keyed = [&](int64_t i) { return Keyed{sort_key(x[i]) ^ flip, i}; };
  const auto write = [&](const Keyed* best) {
    cancellable_for(k, [&](int64_t i) { y[i] = x[positions[i] = best[i].index]; });
  };
  if (k <= kFewToSort) {
    std::array<Keyed, kFewToSort> best;
    for (int64_t i = 0; i < k; ++i) insert_sorted(best.data(), i, keyed(i));
    T bar = x[best[k - 1].index];
    sift(x, k, largest, bar, [&](int64_t i) {
      if (keyed(i).key >= best[k - 1].key) return;
      insert_sorted(best.data(), k - 1, keyed(i));
      bar = x[best[k - 1].index];
    });
    return write(best.data());
  }
  const int64_t room = room_for(k, std::ssize(x));
  std::vector<Keyed> best;
  best.reserve(room);
  cancellable_for(room, [&](int64_t i) { best.push_back(keyed(i)); });
  T bar{};
  const auto cut = [&] {
    sort_by_key(best, k);
    best.resize(k);
    bar = x[best.back().index];
  };
  cut();
  sift(x, room, largest, bar, [&](int64_t i) {
    if (keyed(i).key >= best[k - 1].key) return;
    best.push_back(keyed(i));
    if (std::ssize(best) == room) cut();
  });
  if (std::ssize(best) > k) cut();
  write(best.data());
}

void top_k(Call& call) {
  const size_t axis = call.axis(-1);
  const bool largest = call.attributes.flag("largest", true);
  const Tensor x = sortable(call.in(0));
  const Tensor& output = call.out();
  const Tensor y = x.dtype == output.dtype ? output : Tensor::empty(x.dtype, output.shape);
  const Tensor indices =
      call.output_count() > 1 ? call.out(1) : Tensor::empty(DType::Int64, y.shape);
  expect_scratch({room_for(y.shape[axis], x.shape[axis]), 2, sizeof(Keyed)});
  const Rows positions = Rows::writing(indices, only(axis));
  dispatch_sortable(x.dtype, [&]<class T>() {
    map_rows<T>(x, y, only(axis), [&](auto from, auto to, int64_t row) {
      select_row(from, largest, to, positions.row<int64_t>(row).data());
    });
  });
  positions.store();
  if (y.dtype != output.dtype) convert(y, output);
}

const Operators registered{
    {.name = "TopK",
     .inputs = {2},
     .outputs = {1, 2},
     .types = Numbers,

     .infer = infer_top_k,
     .kernel = top_k},
};

}  // namespace
}  // namespace graphkiln
