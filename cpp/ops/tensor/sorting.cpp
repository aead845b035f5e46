#include "ops/tensor/sorting.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"

namespace graphkiln {
namespace {

constexpr int kMostDigitBits = 11;
constexpr int64_t kWorkPerItem = 32;

// Splits by the leading digit of the range that the keys span, so narrow keys take few passes and
// the later passes run in cache. `spare` has room for as many items.
void radix_sort(Keyed* items, Keyed* spare, int64_t count, int64_t wanted) {
  if (count <= kFewToSort) {
    for (int64_t i = 1; i < count; ++i) insert_sorted(items, i, items[i]);
    return;
  }
  uint64_t low = UINT64_MAX;
  uint64_t high = 0;
  uint64_t differences = 0;
  cancellable_for(count, [&](int64_t i) {
    low = std::min(low, items[i].key);
    high = std::max(high, items[i].key);
    differences |= items[i].key ^ items[0].key;
  });
  if (low == high) return;
  const auto width = [](uint64_t number) { return static_cast<int>(std::bit_width(number)); };
  // Whole numbers and narrow floats all end in the same bits, which need no pass.
  const int shared = std::countr_zero(differences);
  const int shift = std::max(width(high - low) - std::min(width(count), kMostDigitBits), shared);
  const auto digit = [low, shift](uint64_t key) { return (key - low) >> shift; };

  // Each bucket's start moves up to its end as it is filled.
  Ints ends(digit(high) + 1);
  cancellable_for(count, [&](int64_t i) { ++ends[digit(items[i].key)]; });
  const int64_t largest = std::ranges::max(ends);
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), int64_t{0});
  cancellable_for(count, [&](int64_t i) { spare[ends[digit(items[i].key)]++] = items[i]; });
  if (shift == shared) {
    cancellable_copy(spare, count, items);
    return;
  }
  if (largest <= kFewToSort) {
    for (int64_t i = 0; i < count; ++i) insert_sorted(items, i, spare[i]);
    return;
  }
  parallel_ranges(std::ssize(ends), kWorkPerItem * count / std::ssize(ends),
                  [&](int64_t first, int64_t last) {
                    for (int64_t bucket = first; bucket < last; ++bucket) {
                      const int64_t begin = bucket > 0 ? ends[bucket - 1] : 0;
                      const int64_t size = ends[bucket] - begin;
                      cancellable_copy(spare + begin, size, items + begin);
                      if (begin < wanted && size > 1)
                        radix_sort(items + begin, spare + begin, size, wanted - begin);
                    }
                  });
}

}  // namespace

void sort_by_key(std::span<Keyed> items, int64_t wanted) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): a vector would be zeroed
  const auto spare = std::make_unique_for_overwrite<Keyed[]>(items.size());
  radix_sort(items.data(), spare.get(), std::ssize(items), wanted);
}

}  // namespace graphkiln
