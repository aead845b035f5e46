#include "backends/cpu/microkernels/attention.h"

#include "backends/cpu/microkernels/attention_panels.h"
#include "backends/cpu/microkernels/gemm/fixed_formats.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

// So few keys at a time stay in the first-level cache for each row of a group.
constexpr int64_t kRowKeys = 32;

void start_rows(const QueryBlock& block) {
  for (QueryRow* row = block.rows; row < block.rows + block.count; ++row) {
    row->top = kNoTop;
    row->total = 0;
    __builtin_memset(row->sums, 0, block.value_width * sizeof(float));
  }
}

// Fetches the next tile a few lines at a time, so that memory and arithmetic work side by side.
// Its keys come first and then its values, since a single stream is the faster.
struct Fetcher {
  Ahead now, then;
  int64_t share;  // bytes at a time

  GRAPHKILN_INLINE void operator()() {
    if (now.bytes == 0) now = then, then = {};
    const int64_t bytes = least(share, now.bytes);
    for (int64_t i = 0; i < bytes; i += kLine) __builtin_prefetch(now.at + i, 0, 2);
    now = {now.at + bytes, now.bytes - bytes};
  }
};

// The products of a query with up to kLanes keys. The last key fills the other lanes.
GRAPHKILN_INLINE Vec dot_keys(const float* query, FloatRows keys, int64_t count, int64_t width) {
  Vec sums[kLanes] = {};
  for_vectors(width, [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
    const Vec q = load(query + i, lanes);
    const float* key = keys.data + i;
    GRAPHKILN_UNROLL
    for (int j = 0; j < kLanes; ++j) {
      sums[j] += q * load(key, lanes);
      if (j + 1 < count) key += keys.stride;
      asm("" : "+r"(key));  // or each key gets a register, and they spill
    }
  });
  return sum_each(sums);
}

// sums = sums * kept + weights · values, from `column` on.
template <int Vectors = 8>
GRAPHKILN_INLINE void add_values(const float* weights, int64_t count, FloatRows values, float kept,
                                 float* sums, int64_t width, Fetcher& fetch, int64_t column = 0) {
  for (; width - column >= (Vectors > 1 ? Vectors * kLanes : 1); column += Vectors * kLanes) {
    const int64_t lanes = Vectors > 1 ? kLanes : least(kLanes, width - column);
    Vec tile[Vectors] = {};
    for (int64_t j = 0; j < count; ++j) {
      if (j % kLanes == 0) fetch();
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v)
        tile[v] += weights[j] * load(values.data + j * values.stride + column + v * kLanes, lanes);
    }
    GRAPHKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* const at = sums + column + v * kLanes;
      store(at, load(at, lanes) * kept + tile[v], lanes);
    }
  }
  if constexpr (Vectors > 1)
    add_values<Vectors / 2>(weights, count, values, kept, sums, width, fetch, column);
}

// Turns a row's scores from key `first` on into weights. Returns the share that its sums keep.
GRAPHKILN_INLINE float weigh(const QueryBlock& block, QueryRow& row, float* scores, int64_t first,
                             int64_t count) {
  cap(scores, count, block.softcap);
  Vec tops = splat(row.top);
  for_vectors(count, [&](int64_t j, int64_t lanes) {
    Vec score = load(scores + j);
    if (row.bias != nullptr) score = biased(score, load(row.bias + first + j, lanes), block.fill);
    score = first_lanes(lanes) ? score : splat(-INFINITY);
    store(scores + j, score);
    tops = at_least(tops, score);
  });
  const Vec top = splat(fold_lanes(tops, at_least));
  Vec total{};
  for (int64_t j = 0; j < count; j += kLanes) {
    const Vec weight = weight_of(load(scores + j), top);
    store(scores + j, weight);
    total += weight;
  }
  const float kept = weight_of(splat(row.top), top)[0];
  row.top = top[0];
  row.total = row.total * kept + sum_lanes(total);
  return kept;
}

// Each step takes all rows in turn, so that their long chains of dependent operations overlap.
[[gnu::flatten]] void add_to_rows(const QueryBlock& block, const KeyTile& tile) {
  alignas(Vec) float scores[kLeastPanelRows][kRowKeys];
  float kept[kLeastPanelRows];
  const int64_t turns = 2 * block.count * kRowKeys / kLanes;
  const int64_t lines = (tile.next_keys.bytes + tile.next_values.bytes) / kLine;
  Fetcher fetch{tile.next_keys, tile.next_values, (lines / turns + 1) * kLine};
  const auto for_each_row = [&](auto body) {
    for (int64_t r = 0; r < block.count; ++r) {
      const KeyRange seen = within(block.rows[r].seen, tile);
      if (seen.begin < seen.end) body(r, seen.begin, seen.end - seen.begin);
    }
  };
  for_each_row([&](int64_t r, int64_t first, int64_t count) {
    for_vectors(count, [&](int64_t j, int64_t lanes) {
      fetch();
      const FloatRows keys = from_key(tile.keys, first + j);
      store(scores[r] + j,
            dot_keys(block.rows[r].query, keys, lanes, block.key_width) * block.scale);
    });
  });
  for_each_row([&](int64_t r, int64_t first, int64_t count) {
    kept[r] = weigh(block, block.rows[r], scores[r], tile.range.begin + first, count);
  });
  for_each_row([&](int64_t r, int64_t first, int64_t count) {
    add_values(scores[r], count, from_key(tile.values, first), kept[r], block.rows[r].sums,
               block.value_width, fetch);
  });
}

float trim(const float* bias, float low, KeyRange& range) {
  constexpr int kStretch = 4 * kLanes;
  Vec highest = splat(-INFINITY);
  const auto cuts_one = [&](int64_t at) {
    if (!(bias[at] <= low)) return false;
    highest = at_least(highest, splat(bias[at]));
    return true;
  };
  const auto cuts_stretch = [&](int64_t at) {
    const auto part = [&](int i) { return load(bias + at + i * kLanes); };
    const Vec high = larger(larger(part(0), part(1)), larger(part(2), part(3)));
    if (any(~(high <= low))) return false;
    highest = at_least(highest, high);
    return true;
  };
  auto [begin, end] = range;
  while (end - begin >= kStretch && cuts_stretch(end - kStretch)) end -= kStretch;
  while (begin < end && cuts_one(end - 1)) --end;
  while (end - begin >= kStretch && cuts_stretch(begin)) begin += kStretch;
  while (begin < end && cuts_one(begin)) ++begin;
  range = {begin, end};
  return fold_lanes(highest, at_least);
}

[[gnu::flatten]] float largest(FloatRows x, int64_t rows, int64_t width) {
  IntVec high{};  // as integers, NaN is above infinity
  for (int64_t row = 0; row < rows; ++row) {
    for_vectors(width, [&](int64_t i, int64_t lanes) {
      const IntVec size = bits(abs(load(x.data + row * x.stride + i, lanes)));
      high = size > high ? size : high;
    });
  }
  return fold_lanes(from_bits(high), larger);
}

[[gnu::flatten]] void accumulate(const float* x, float factor, float* y, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    store(y + i, load(y + i, lanes) + load(x + i, lanes) * factor, lanes);
  });
}

}  // namespace

template <>
AttentionRoutines built_for<AttentionRoutines, kIsa>() {
  return {.panels = kPanels<Floats>,
          .rows = {kRowKeys, start_rows, add_to_rows, [](const QueryBlock&) {}},
#if defined(__AVX2__) && !defined(__AVX512F__)
          .rounded = kPanels<Fixed16<false>>,
#endif
#ifdef __AVX2__
          .rounded_vnni = kPanels<Fixed16<true>>,
#endif
          .panel = kTileColumns,
          .trim = trim,
          .largest = largest,
          .accumulate = accumulate};
}

}  // namespace graphkiln::cpu
