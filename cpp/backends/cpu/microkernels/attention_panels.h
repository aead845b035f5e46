#pragma once

// Attention with a query in each lane, in float32 or in 16-bit fixed point.

#include <cfloat>
#include <type_traits>

#include "backends/cpu/microkernels/attention.h"
#include "backends/cpu/microkernels/gemm/fixed_point.h"
#include "backends/cpu/microkernels/gemm/tiles.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {

// Finite, so that a score of minus infinity gives a weight of zero whatever came before it.
constexpr float kNoTop = -FLT_MAX;

constexpr int64_t kLine = 64;

GRAPHKILN_INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

// The part of `range` in the tile, counted from the tile's start.
GRAPHKILN_INLINE KeyRange within(KeyRange range, const KeyTile& tile) {
  const auto [first, last] = tile.range;
  return {least(most(range.begin, first), last) - first,
          least(most(range.end, first), last) - first};
}

GRAPHKILN_INLINE FloatRows from_key(FloatRows x, int64_t key) {
  return {x.data + key * x.stride, x.stride};
}

// Zero where it would be subnormal, which would slow the product that follows.
GRAPHKILN_INLINE Vec weight_of(Vec score, Vec top) {
  return exp2_of_negative<false>((score - top) * kLog2E);
}

GRAPHKILN_INLINE Vec biased(Vec score, Vec bias, float fill) {
  return bias <= fill ? bias : score + bias;
}

inline void cap(float* scores, int64_t count, float limit) {
  if (!(limit > 0)) return;
  for (int64_t i = 0; i < count; i += kLanes)
    store(scores + i, tanh(load(scores + i) / limit) * limit);
}

// Float32, with the interface of a fixed-point format.
struct Floats {
  GRAPHKILN_INLINE static void add(Vec& sum, Vec a, Vec b) { sum += a * b; }
  GRAPHKILN_INLINE static Vec total(Vec sum) { return sum; }
};

// A tile in fixed point. Each key and each value has its own scale, so a hidden one affects
// nothing.
template <class Format>
struct RoundedTile {
  // Such codes fit 32 bits when they meet weights that add up to kMostWeight, and are then rounded.
  static constexpr float kMostWeight = 262000;
  struct Values : Format {
    static constexpr float kLargest = 8191;
  };
  static constexpr int64_t kMostWords = 1 + kMostRoundedWidth / 2;

  int64_t key_words, value_words;  // with the scale that leads each row
  float keys[kKeyTile * kMostWords];
  float values[(kKeyTile + 1) * kMostWords];
  float pairs[kKeyTile / 2 * kMostRoundedWidth];  // a word holds an element of two values

  // Returns false if anything is infinite or NaN.
  bool set(const QueryBlock& block, const KeyTile& tile) {
    const int64_t count = tile.range.end - tile.range.begin;
    key_words = Format::row_bytes(block.key_width) / 4;
    value_words = Format::row_bytes(block.value_width) / 4;
    Rounder<Format, false>::round(tile.keys.data, tile.keys.stride, count, block.key_width,
                                  reinterpret_cast<char*>(keys));
    Rounder<Values, false>::round(tile.values.data, tile.values.stride, count, block.value_width,
                                  reinterpret_cast<char*>(values));
    __builtin_memset(values + count * value_words, 0, 4 * value_words);
    bool finite = true;
    for (int64_t j = 0; j < count; ++j) finite &= keys[j * key_words] + value_scale(j) < INFINITY;
    float* to = pairs;
    for (const float* row = values; row < values + count * value_words; row += 2 * value_words) {
      for (int64_t word = 1; word < value_words; word += kLanes, to += 2 * kLanes) {
        const auto even = load_as<WordVec>(row + word);
        const auto odd = load_as<WordVec>(row + value_words + word);
        store_as(to, (even & 0xffff) | odd << 16);
        store_as(to + kLanes, even >> 16 | (odd & 0xffff0000));
      }
    }
    return finite;
  }
  GRAPHKILN_INLINE float value_scale(int64_t j) const { return values[j * value_words]; }
};

// Up to kTileColumns rows of a block, transposed: each of these has a vector of rows per index.
template <int Vectors>
struct Panel {
  static constexpr int64_t kWidth = int64_t{Vectors} * kLanes;

  const QueryBlock& block;
  int64_t first;
  float* queries = block.scratch + kKeyTile * kTileColumns + first * block.row_floats;
  float* sums = queries + block.key_width * kWidth;
  float* tops = sums + block.value_width * kWidth;
  float* totals = tops + kWidth;
  float* rounded_queries = totals + kWidth;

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

  template <class Format>
  [[gnu::flatten]] void start() const {
    const float scale = block.scale;
    if constexpr (!std::is_same_v<Format, Floats>) {
      const int64_t words = Format::row_bytes(block.key_width) / 4;
      const auto rounded = [&](const QueryRow& r) {
        return block.scratch + (&r - &row(0)) * words;
      };
      for (int64_t lane = 0; lane < least(kWidth, block.count - first); ++lane) {
        Rounder<Format, false>::round(row(lane).query, 0, 1, block.key_width,
                                      reinterpret_cast<char*>(rounded(row(lane))));
      }
      gather(rounded, words,
             [&](int64_t at, Vec x) { store(rounded_queries + at, at < kWidth ? x * scale : x); });
    }
    gather([](const QueryRow& r) { return r.query; }, block.key_width,
           [&](int64_t at, Vec x) { store(queries + at, x * scale); });
    for (float* sum = sums; sum < totals + kWidth; sum += kLanes) store(sum, Vec{});
    for (int v = 0; v < Vectors; ++v) store(tops + v * kLanes, splat(kNoTop));
  }

  // Calls `finish(index, lane, sum)` for the products of `b` with some rows of `a`, or with
  // `Across` with some of its columns.
  template <class Format, bool Across, int Rows>
  GRAPHKILN_INLINE static void multiply_tile(FloatRows a, int64_t index, const float* b,
                                             int64_t depth, Prefetch::Stream& ahead, auto finish) {
    using Word = std::conditional_t<std::is_same_v<Format, Floats>, float, uint32_t>;
    using Words = std::conditional_t<std::is_same_v<Format, Floats>, Vec, WordVec>;
    Words tile[Rows][Vectors] = {};
    const float* const end = b + depth * kWidth;
    a.data += Across ? index : index * a.stride;
    do {
      __builtin_prefetch(ahead.at, 0, 2);
      ahead.at += ahead.step;
      Words lanes[Vectors];
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) lanes[v] = load_as<Words>(b + v * kLanes);
      GRAPHKILN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words x = load_as<Word>(a.data + (Across ? r : r * a.stride)) - Words{};
        GRAPHKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) Format::add(tile[r][v], x, lanes[v]);
      }
      a.data += Across ? a.stride : 1;
      b += kWidth;
    } while (b < end);
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v)
        finish(index + r, v * kLanes, __builtin_convertvector(Format::total(tile[r][v]), Vec));
    }
  }

  template <class Format, bool Across, int Rows = kTileRows>
  [[gnu::noinline, gnu::flatten]] static void multiply(FloatRows a, int64_t count, const float* b,
                                                       int64_t depth, Prefetch::Stream ahead,
                                                       auto finish, int64_t index = 0) {
    // A rest of eight goes as two fours: two rows alone would wait on their own sums.
    for (; count - index >= Rows && (Rows != 6 || count - index != 8); index += Rows)
      multiply_tile<Format, Across, Rows>(a, index, b, depth, ahead, finish);
    if constexpr (Rows > 1) {
      constexpr int kFewer = Rows == kTileRows ? 4 : Rows / 2;
      if (index < count) multiply<Format, Across, kFewer>(a, count, b, depth, ahead, finish, index);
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
  void weigh(float* scores, int64_t count, float* kept) const {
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
      const Vec share = weight_of(load(tops + v * kLanes), top[v]);
      store(kept + v * kLanes, share);
      store(tops + v * kLanes, top[v]);
      store(totals + v * kLanes, load(totals + v * kLanes) * share + total[v]);
    }
  }

  // Folds the values' scales into the weights, and rounds those in pairs. Gives each row's scale.
  template <class Format>
  static void round_weights(float* weights, const RoundedTile<Format>& tile, int64_t begin,
                            int64_t count, float* scales) {
    for (int lane = 0; lane < kWidth; lane += kLanes) {
      float* const column = weights + lane;
      if (count % 2 == 1) store(column + count * kWidth, Vec{});
      const auto scaled = [&](int64_t j) {
        return load(column + j * kWidth) * tile.value_scale(begin + j);
      };
      Vec peak = splat(FLT_MIN * INT16_MAX);
      Vec sum = splat(FLT_MIN * tile.kMostWeight);
      for (int64_t j = 0; j < count; j += 2) {
        peak = at_least(peak, at_least(scaled(j), scaled(j + 1)));
        sum += scaled(j) + scaled(j + 1);
      }
      const Vec factor = at_most(INT16_MAX / peak, tile.kMostWeight / sum);
      store(scales + lane, 1 / factor);
      for (int64_t j = 0; j < count; j += 2) {
        const auto code = [&](int64_t k) { return WordVec(scaled(k) * factor + kRounder); };
        store_as(column + j / 2 * kWidth, (code(j) & 0xffff) | code(j + 1) << 16);
      }
    }
  }

  template <class Format = Floats>
  void add(const KeyTile& tile, const RoundedTile<Format>* rounded = nullptr) const {
    constexpr bool kRounds = !std::is_same_v<Format, Floats>;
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
    if (any.begin >= any.end) return;
    if (kRounds) any.begin &= -2;
    const int64_t count = any.end - any.begin;
    // The first panel fetches the next tile, a little in each step of its products.
    const auto stream = [&](Ahead next, int64_t width) {
      const int64_t step = least(next.bytes * kTileRows / (count * width), kLine);
      return Prefetch::Stream{next.at, first == 0 ? step : 0};
    };

    float* const scores = block.scratch;
    if constexpr (kRounds) {
      const int64_t words = rounded->key_words;
      const float* const keys = rounded->keys + any.begin * words;
      multiply<Format, false>({keys + 1, words}, count, rounded_queries + kWidth, words - 1,
                              stream(tile.next_keys, words - 1),
                              [=, scales = rounded_queries](int64_t j, int lane, Vec sum) {
                                store(scores + j * kWidth + lane,
                                      sum * keys[j * words] * load(scales + lane));
                              });
    } else {
      multiply<Floats, false>(
          from_key(tile.keys, any.begin), count, queries, block.key_width,
          stream(tile.next_keys, block.key_width),
          [=](int64_t j, int lane, Vec sum) { store(scores + j * kWidth + lane, sum); });
    }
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
    float kept[kWidth];
    weigh(scores, count, kept);
    float scales[kWidth];
    const auto accumulate = [&kept, &scales, to = sums](int64_t i, int lane, Vec sum) {
      float* const at = to + i * kWidth + lane;
      if (kRounds) sum *= load(scales + lane);
      store(at, load(at) * load(kept + lane) + sum);
    };
    if constexpr (kRounds) {
      round_weights(scores, *rounded, any.begin, count, scales);
      const FloatRows pairs{rounded->pairs, 2 * (rounded->value_words - 1)};
      multiply<Format, true>(from_key(pairs, any.begin / 2), block.value_width, scores,
                             (count + 1) / 2, stream(tile.next_values, rounded->value_words - 1),
                             accumulate);
    } else {
      multiply<Floats, true>(from_key(tile.values, any.begin), block.value_width, scores, count,
                             stream(tile.next_values, block.value_width), accumulate);
    }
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

template <class Format>
constexpr AttentionRoutines::Kernel kPanels{
    kKeyTile,
    [](const QueryBlock& b) {
      for_each_panel(b, [](const auto& p) { p.template start<Format>(); });
    },
    [](const QueryBlock& b, const KeyTile& tile) {
      if constexpr (!std::is_same_v<Format, Floats>) {
        if (RoundedTile<Format> rounded; rounded.set(b, tile))
          return for_each_panel(b, [&](const auto& p) { p.add(tile, &rounded); });
      }
      for_each_panel(b, [&](const auto& p) { p.add(tile); });
    },
    [](const QueryBlock& b) { for_each_panel(b, [](const auto& p) { p.finish(); }); }};

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
