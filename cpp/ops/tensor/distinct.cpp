#include "ops/tensor/distinct.h"

#include <algorithm>

#include "base/function_ref.h"
#include "base/system/cancellation.h"
#include "ops/support/scratch.h"

namespace graphkiln {
namespace {

// Sorts by the keys at depth 0, then each run of ties by those at depth 1, and so on while
// `goes_on(key, depth)` says that there is more to compare.
Distinct refine(int64_t count, FunctionRef<uint64_t(int64_t index, int64_t depth)> key_of,
                FunctionRef<bool(uint64_t key, int64_t depth)> goes_on) {
  struct Ties {
    int64_t begin, count, depth;
  };
  expect_scratch({count, 3, sizeof(Keyed)});
  Distinct result;
  result.order.reserve(count);
  result.groups.reserve(count);
  cancellable_for(count, [&](int64_t i) { result.order.push_back({key_of(i, 0), i}); });
  sort_by_key(result.order);
  // Stretches that are sorted at their depth. The one on top comes first in the order.
  std::vector<Ties> pending;
  if (count > 0) pending.push_back({0, count, 0});
  for (int64_t step = 0; !pending.empty(); ++step) {
    check_cancelled_before(step);
    const auto [begin, left, depth] = pending.back();
    Keyed* const run = &result.order[begin];
    const uint64_t key = run->key;
    int64_t size = 1;
    while (size < left && run[size].key == key) ++size;
    pending.back() = {begin + size, left - size, depth};
    if (size == left) pending.pop_back();
    if (size == 1 || !goes_on(key, depth)) {
      result.groups.push_back({begin, size});
      continue;
    }
    cancellable_for(size,
                    [&, next = depth + 1](int64_t i) { run[i].key = key_of(run[i].index, next); });
    sort_by_key({run, run + size});
    pending.push_back({begin, size, depth + 1});
  }
  return result;
}

// A key holds seven bytes, and then how many of them there are, or 8 if more follow.
Distinct distinct_strings(std::span<const std::string> strings) {
  constexpr size_t kBytes = 7;
  const auto key_of = [&](int64_t index, int64_t depth) {
    const std::string_view rest = std::string_view(strings[index]).substr(depth * kBytes);
    uint64_t key = 0;
    for (size_t i = 0; i < kBytes; ++i)
      key = key << 8 | (i < rest.size() ? static_cast<uint8_t>(rest[i]) : 0);
    return key << 8 | std::min(rest.size(), kBytes + 1);
  };
  return refine(std::ssize(strings), key_of,
                [](uint64_t key, int64_t) { return key % 256 > kBytes; });
}

}  // namespace

void Distinct::number(int64_t* numbers) const {
  cancellable_for(std::ssize(groups), [&](int64_t number) {
    const Keyed* members = &order[groups[number].begin];
    check_cancelled_before(groups[number].count);
    cancellable_for(groups[number].count, [&](int64_t i) { numbers[members[i].index] = number; });
  });
}

Distinct distinct_slices(const Tensor& x, AxisSplit split) {
  const int64_t size = split.outer * split.inner;
  if (x.dtype == DType::String) {
    Distinct strings = distinct_strings(x.span<std::string>());
    if (size == 1) return strings;
    const Tensor ranks = Tensor::empty(DType::Int64, x.shape);
    strings.number(ranks.as<int64_t>());
    return distinct_slices(ranks, split);
  }
  const Tensor numbers = sortable(x);
  Distinct result;
  dispatch_sortable(numbers.dtype, [&]<class T>() {
    const auto key_of = [&, data = numbers.as<T>()](int64_t index, int64_t depth) -> uint64_t {
      if (depth == 0) return size > 0 ? sort_key(data[index * split.inner]) : 0;
      return sort_key(
          data[(depth / split.inner * split.length + index) * split.inner + depth % split.inner]);
    };
    result =
        refine(split.length, key_of, [=](uint64_t, int64_t depth) { return depth + 1 < size; });
  });
  return result;
}

Distinct distinct_elements(const Tensor& x) { return distinct_slices(x, {Shape{x.count()}, 0}); }

}  // namespace graphkiln
