#include "backends/cpu/microkernels/linear_attention.h"

#include "backends/cpu/microkernels/functions.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

constexpr int64_t kVectors = 4, kWidth = kVectors * kLanes;

// Adds up the rows, each times `weight(row)`.
template <class Weight>
GRAPHKILN_INLINE void recall(const StateStrip& s, Weight weight, Vec (&to)[kVectors]) {
  Vec odd[kVectors] = {};  // a second sum hides the latency of an addition
  const auto add = [&](int64_t row, Vec(&sums)[kVectors]) {
    const float factor = weight(row);
    GRAPHKILN_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums[v] += factor * load(s.state + row * kWidth + v * kLanes);
  };
  for (int64_t row = 0; row + 1 < s.rows; row += 2) {
    add(row, to);
    add(row + 1, odd);
  }
  if (s.rows % 2 != 0) add(s.rows - 1, to);
  GRAPHKILN_UNROLL
  for (int v = 0; v < kVectors; ++v) to[v] += odd[v];
}

[[gnu::flatten]] void update(const StateStrip& strip, const float* key, const float* value,
                             const float* decay, int64_t decays, const float* beta) {
  const StateStrip s = strip;
  const Vec common = decays == 1 ? exp(splat(*decay)) : splat(1);
  for_vectors(s.rows, [&](int64_t i, int64_t lanes) {
    store(s.factors + i, decays > 1 ? exp(load(decay + i, lanes)) : common, lanes);
  });
  Vec change[kVectors] = {};
  if (beta != nullptr) recall(s, [&](int64_t row) { return key[row] * s.factors[row]; }, change);
  GRAPHKILN_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    const int64_t lanes = least(kLanes, s.columns - v * kLanes);
    const Vec given = lanes > 0 ? load(value + v * kLanes, lanes) : Vec{};
    change[v] = beta != nullptr ? *beta * (given - change[v]) : given;
  }
  for (int64_t row = 0; row < s.rows; ++row) {
    const float kept = s.factors[row];
    const float weight = key[row];
    GRAPHKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* at = s.state + row * kWidth + v * kLanes;
      store(at, kept * load(at) + weight * change[v]);
    }
  }
}

[[gnu::flatten]] void read(const StateStrip& s, const float* query, float scale, float* to) {
  Vec sums[kVectors] = {};
  recall(s, [&](int64_t row) { return query[row]; }, sums);
  GRAPHKILN_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    const int64_t lanes = least(kLanes, s.columns - v * kLanes);
    if (lanes > 0) store(to + v * kLanes, scale * sums[v], lanes);
  }
}

}  // namespace

template <>
LinearAttentionRoutines built_for<LinearAttentionRoutines, kIsa>() {
  return {kWidth, update, read};
}

}  // namespace graphkiln::cpu
