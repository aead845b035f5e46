#include "backends/cpu/microkernels/attention.h"

#include <cfloat>

#include "backends/cpu/microkernels/functions.h"
#include "backends/cpu/microkernels/gemm/tiles.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

// Finite, so that a score of minus infinity gives a weight of zero whatever came before it.
constexpr float kNoTop = -FLT_MAX;

// So few keys at a time stay in the first-level cache for each row of a group.
constexpr int64_t kRowKeys = 32;
constexpr int64_t kLine = 64;

GRAPHKILN_INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

// The part of `range` in the tile, counted from the tile's start.
GRAPHKILN_INLINE KeyRange within(KeyRange range, const KeyTile& tile) {
  const auto [first, last] = tile.range;
  return {least(most(range.begin, first), last) - first,
          least(most(range.end, first), last) - first};
}

// Zero where it would be subnormal, which would slow the product that follows.
GRAPHKILN_INLINE Vec weight_of(Vec score, Vec top) {
  return exp2_of_negative<false>((score - top) * kLog2E);
}

GRAPHKILN_INLINE Vec biased(Vec score, Vec bias, float fill) {
  return bias <= fill ? bias : score + bias;
}

void cap(float* scores, int64_t count, float limit) {
  if (!(limit > 0)) return;
  for (int64_t i = 0; i < count; i += kLanes)
    store(scores + i, tanh(load(scores + i) / limit) * limit);
}

// Up to kTileColumns rows of a block, transposed: each of these has a vector of rows per index.
template <int Vectors>
struct Panel {
  static constexpr int64_t kWidth = int64_t{Vectors} * kLanes;

  const QueryBlock& block;
  int64_t first;
  float* queries =
      block.scratch + kKeyTile * kTileColumns + first * (block.key_width + block.value_width + 2);
  float* sums = queries + block.key_width * kWidth;
  float* tops = sums + block.value_width * kWidth;
  float* totals = tops + kWidth;

  // Spare lanes repeat the last row.
  QueryRow& row(int64_t lane) const { return block.rows[least(first + lane, block.count - 1)]; }

  // Calls `take(offset, vector)` for the transpose of `count` elements of each row's `source`.
  GRAPHKILN_INLINE void gather(auto source, int64_t count, auto take) const {
    for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
      const float* from[kLanes];
      for (int r = 0; r < kLanes; ++r) from[r] = source(row(lane + r));
      for_vectors(count, [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
        Vec square[kLanes];
        GRAPHKILN_UNROLL
        for (int r = 0; r < kLanes; ++r) square[r] = load(from[r] + i, lanes);
        transpose(square);
        GRAPHKILN_UNROLL
        for (int c = 0; c < kLanes; ++c) {
          if (c < lanes) take((i + c) * kWidth + lane, square[c]);
        }
      });
    }
  }

  [[gnu::flatten]] void start() const {
    const float scale = block.scale;
    gather([](const QueryRow& r) { return r.query; }, block.key_width,
           [&](int64_t at, Vec x) { store(queries + at, x * scale); });
    for (float* sum = sums; sum < totals + kWidth; sum += kLanes) store(sum, Vec{});
    for (int v = 0; v < Vectors; ++v) store(tops + v * kLanes, splat(kNoTop));
  }

  // c = a b for some rows of `a`; or with `Weighs`, c = c * kept + aᵀ b for some of its columns.
  template <bool Weighs, int Rows>
  GRAPHKILN_INLINE static void multiply_tile(FloatRows a, const float* b, int64_t depth, float* c,
                                             const Vec* kept, Prefetch::Stream& ahead) {
    Vec tile[Rows][Vectors] = {};
    const float* const end = b + depth * kWidth;
    do {
      __builtin_prefetch(ahead.at, 0, 2);
      ahead.at += ahead.step;
      Vec lanes[Vectors];
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) lanes[v] = load(b + v * kLanes);
      GRAPHKILN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec x = splat(a.data[Weighs ? r : r * a.stride]);
        GRAPHKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) tile[r][v] += x * lanes[v];
      }
      a.data += Weighs ? a.stride : 1;
      b += kWidth;
    } while (b < end);
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v, c += kLanes)
        store(c, Weighs ? load(c) * kept[v] + tile[r][v] : tile[r][v]);
    }
  }

  template <bool Weighs, int Rows = kTileRows>
  [[gnu::noinline]] static void multiply(FloatRows a, int64_t count, const float* b, int64_t depth,
                                         float* c, const Vec* kept, Prefetch::Stream ahead) {
    // A rest of eight goes as two fours: two rows alone would wait on their own sums.
    for (; count >= Rows && (Rows != 6 || count != 8); count -= Rows) {
      multiply_tile<Weighs, Rows>(a, b, depth, c, kept, ahead);
      a.data += Weighs ? Rows : Rows * a.stride;
      c += Rows * kWidth;
    }
    if constexpr (Rows > 1) {
      constexpr int kFewer = Rows == kTileRows ? 4 : Rows / 2;
      if (count > 0) multiply<Weighs, kFewer>(a, count, b, depth, c, kept, ahead);
    }
  }

  [[gnu::flatten]] void add_bias(float* scores, int64_t key, int64_t count) const {
    const float* const shared = row(0).bias;
    bool same = true;
    for (int lane = 1; lane < kWidth; ++lane) same &= row(lane).bias == shared;
    const auto add = [&, fill = block.fill](int64_t at, Vec x) {
      store(scores + at, biased(load(scores + at), x, fill));
    };
    if (!same) return gather([&](const QueryRow& r) { return r.bias + key; }, count, add);
    for (int64_t j = 0; j < count; ++j) {
      for (int v = 0; v < Vectors; ++v) add(j * kWidth + v * kLanes, splat(shared[key + j]));
    }
  }

  // Turns scores into weights, and gives the factor by which the sums so far shrink.
  void weigh(float* scores, int64_t count, Vec* kept) const {
    Vec top[Vectors];
    Vec total[Vectors] = {};
    const auto for_each_score = [&](auto body) __attribute__((always_inline)) {
      for (float* at = scores; at < scores + count * kWidth; at += kWidth) {
        GRAPHKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) body(v, at + v * kLanes);
      }
    };
    GRAPHKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) top[v] = load(tops + v * kLanes);
    for_each_score([&](int v, const float* at) { top[v] = at_least(top[v], load(at)); });
    for_each_score([&](int v, float* at) {
      const Vec weight = weight_of(load(at), top[v]);
      store(at, weight);
      total[v] += weight;
    });
    GRAPHKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      kept[v] = weight_of(load(tops + v * kLanes), top[v]);
      store(tops + v * kLanes, top[v]);
      store(totals + v * kLanes, load(totals + v * kLanes) * kept[v] + total[v]);
    }
  }

  void add(const KeyTile& tile) const {
    int32_t begins[kWidth];
    int32_t ends[kWidth];
    KeyRange any{kKeyTile, 0};  // what some row sees,
    KeyRange all{0, kKeyTile};  // and what all do
    for (int lane = 0; lane < kWidth; ++lane) {
      const auto [begin, end] = within(row(lane).seen, tile);
      begins[lane] = static_cast<int32_t>(begin);
      ends[lane] = static_cast<int32_t>(end);
      if (begin < end) any = {least(any.begin, begin), most(any.end, end)};
      all = {most(all.begin, begin), least(all.end, end)};
    }
    const int64_t count = any.end - any.begin;
    if (count <= 0) return;
    const auto seen = [&](FloatRows x) {
      return FloatRows{x.data + any.begin * x.stride, x.stride};
    };

    // The first panel fetches the next tile, a little in each step of its products.
    const auto stream = [&](Ahead next, int64_t width) {
      const int64_t step = least(next.bytes * kTileRows / (count * width), kLine);
      return Prefetch::Stream{next.at, first == 0 ? step : 0};
    };

    float* const scores = block.scratch;
    multiply<false>(seen(tile.keys), count, queries, block.key_width, scores, nullptr,
                    stream(tile.next_keys, block.key_width));
    cap(scores, count * kWidth, block.softcap);
    if (row(0).bias != nullptr) add_bias(scores, tile.range.begin + any.begin, count);
    const auto hide = [&](int64_t begin, int64_t end) {
      for (auto j = static_cast<int32_t>(begin); j < end; ++j) {
        for (int lane = 0; lane < kWidth; lane += kLanes) {
          float* const at = scores + (j - any.begin) * kWidth + lane;
          const IntVec sees =
              (load_as<IntVec>(begins + lane) <= j) & (load_as<IntVec>(ends + lane) > j);
          store(at, sees ? load(at) : splat(-INFINITY));
        }
      }
    };
    hide(any.begin, least(all.begin, any.end));
    hide(most(all.end, any.begin), any.end);
    Vec kept[Vectors];
    weigh(scores, count, kept);
    multiply<true>(seen(tile.values), block.value_width, scores, count, sums, kept,
                   stream(tile.next_values, block.value_width));
  }

  [[gnu::flatten]] void finish() const {
    for (int64_t lane = 0; lane < kWidth; ++lane) {
      row(lane).top = tops[lane];
      row(lane).total = totals[lane];
    }
    for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
      float* to[kLanes];
      for (int r = 0; r < kLanes; ++r) to[r] = row(lane + r).sums;
      for_vectors(block.value_width, [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
        Vec square[kLanes];
        GRAPHKILN_UNROLL
        for (int c = 0; c < kLanes; ++c)
          square[c] = load(sums + (i + least(c, lanes - 1)) * kWidth + lane);
        transpose(square);
        GRAPHKILN_UNROLL
        for (int r = 0; r < kLanes; ++r) store(to[r] + i, square[r], lanes);
      });
    }
  }
};

template <int Vectors = kTileVectors>
void for_each_panel(const QueryBlock& block, auto body, int64_t first = 0) {
  for (; block.count - first > (Vectors - 1) * kLanes; first += kTileColumns)
    body(Panel<Vectors>{block, first});
  if constexpr (Vectors > 1) for_each_panel<Vectors - 1>(block, body, first);
}

void start_rows(const QueryBlock& block) {
  for (QueryRow* row = block.rows; row < block.rows + block.count; ++row) {
    row->top = kNoTop;
    row->total = 0;
    __builtin_memset(row->sums, 0, block.value_width * sizeof(float));
  }
}

// Fetches the next tile a few lines at a time, so that memory and arithmetic work side by side.
struct Fetcher {
  Ahead keys, values;
  int64_t share;  // bytes of each at a time

  GRAPHKILN_INLINE void operator()() {
    for (Ahead* next : {&keys, &values}) {
      const int64_t bytes = least(share, next->bytes);
      for (int64_t i = 0; i < bytes; i += kLine) __builtin_prefetch(next->at + i, 0, 2);
      *next = {next->at + bytes, next->bytes - bytes};
    }
  }
};

// The products of a query with up to kLanes keys.
GRAPHKILN_INLINE Vec dot_keys(const float* query, FloatRows keys, int64_t count, int64_t width) {
  Vec sums[kLanes] = {};
  for_vectors(width, [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
    const Vec q = load(query + i, lanes);
    GRAPHKILN_UNROLL
    for (int j = 0; j < kLanes; ++j)
      sums[j] += q * load(keys.data + least(j, count - 1) * keys.stride + i, lanes);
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

[[gnu::flatten]] void add_to_rows(const QueryBlock& block, const KeyTile& tile) {
  float* const scores = block.scratch;
  const int64_t turns = 2 * block.count * kRowKeys / kLanes;
  const int64_t lines = most(tile.next_keys.bytes, tile.next_values.bytes) / kLine;
  Fetcher fetch{tile.next_keys, tile.next_values, (lines / turns + 1) * kLine};
  for (QueryRow* row = block.rows; row < block.rows + block.count; ++row) {
    const KeyRange seen = within(row->seen, tile);
    const int64_t count = seen.end - seen.begin;
    if (count <= 0) continue;
    const auto from = [&](FloatRows x, int64_t j) {
      return FloatRows{x.data + (seen.begin + j) * x.stride, x.stride};
    };
    for_vectors(count, [&](int64_t j, int64_t lanes) {
      fetch();
      store(scores + j,
            dot_keys(row->query, from(tile.keys, j), lanes, block.key_width) * block.scale);
    });
    cap(scores, count, block.softcap);
    Vec tops = splat(row->top);
    for_vectors(count, [&](int64_t j, int64_t lanes) {
      Vec score = load(scores + j);
      if (row->bias != nullptr)
        score =
            biased(score, load(row->bias + tile.range.begin + seen.begin + j, lanes), block.fill);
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
    const float kept = weight_of(splat(row->top), top)[0];
    row->top = top[0];
    row->total = row->total * kept + sum_lanes(total);
    add_values(scores, count, from(tile.values, 0), kept, row->sums, block.value_width, fetch);
  }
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
  return {
      .panels = {kKeyTile,
                 [](const QueryBlock& b) { for_each_panel(b, [](const auto& p) { p.start(); }); },
                 [](const QueryBlock& b, const KeyTile& tile) {
                   for_each_panel(b, [&](const auto& p) { p.add(tile); });
                 },
                 [](const QueryBlock& b) { for_each_panel(b, [](const auto& p) { p.finish(); }); }},
      .rows = {kRowKeys, start_rows, add_to_rows, [](const QueryBlock&) {}},
      .panel = kTileColumns,
      .trim = trim,
      .largest = largest,
      .accumulate = accumulate};
}

}  // namespace graphkiln::cpu
