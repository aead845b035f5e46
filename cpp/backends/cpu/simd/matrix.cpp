#include "backends/cpu/simd/matrix.h"

#include "backends/cpu/simd/vec.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

template <class Weight, int Rows, int Vectors>
[[gnu::noinline]] void multiply_tile(const Tile& tile) {
  Vec sums[Rows][Vectors] = {};
  const auto* b = static_cast<const Weight*>(tile.b);
  const char* ahead = tile.prefetch;
  const int64_t depth = tile.depth;
  const int64_t b_stride = tile.b_stride;
  const int64_t prefetch_step = tile.prefetch_step;
  int64_t tap = 0;
  do {
    const float* a[Rows];
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) a[r] = tile.a[tap * tile.a_stride + r] + tile.a_offset + depth;
    int64_t k = -depth;
    do {
      __builtin_prefetch(ahead, 0, 2);
      ahead += prefetch_step;
      Vec weights[Vectors];
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] = load(b + v * kLanes);
      b += b_stride;
      GRAPHKILN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec x = splat(a[r][k]);
        GRAPHKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] += x * weights[v];
      }
    } while (++k < 0);
  } while (++tap < tile.taps);

  const Finish finish = tile.finish;
  const int64_t last_lanes = tile.columns - (Vectors - 1) * kLanes;
  const auto for_each_sum = [&](auto body) __attribute__((always_inline)) {
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v)
        body(sums[r][v], r, v * kLanes, v + 1 < Vectors ? kLanes : last_lanes);
    }
  };
  if (finish.bias != nullptr) {
    for_each_sum([&](Vec& sum, int, int column, int64_t lanes)
                     __attribute__((always_inline)) { sum += load(finish.bias + column, lanes); });
  }
  if (finish.addend != nullptr) {
    for_each_sum([&](Vec& sum, int row, int column, int64_t lanes) __attribute__((always_inline)) {
      sum += load(finish.addend + row * finish.addend_stride + column, lanes);
    });
  }
  float* const c = tile.c;
  const int64_t c_stride = tile.c_stride;
  for_each_sum([&](Vec& sum, int row, int column, int64_t lanes) __attribute__((always_inline)) {
    store(c + row * c_stride + column, clamp(sum, finish.low, finish.high), lanes);
  });
}

template <class Weight, int Rows = kTileRows, int Vectors = kPanelVectors>
void multiply(const Tile& tile) {
  if constexpr (Rows > 1) {
    if (tile.rows < Rows) return multiply<Weight, Rows - 1, Vectors>(tile);
  }
  if constexpr (Vectors > 1) {
    if (tile.columns <= (Vectors - 1) * kLanes) return multiply<Weight, Rows, Vectors - 1>(tile);
  }
  multiply_tile<Weight, Rows, Vectors>(tile);
}

template <class Weight>
void pack(const Packing& packing) {
  const Packing p = packing;
  const int64_t width = (p.columns + kLanes - 1) / kLanes * kLanes;
  const int64_t channels = p.depth / p.taps;
  const auto row = [&](int64_t k) {
    return static_cast<Weight*>(p.to) +
           (p.taps == 1 ? k : k % p.taps * channels + k / p.taps) * width;
  };
  if (p.depth_stride == 1 && p.column_stride != 1) {
    for (int64_t c = 0; c < p.columns; c += kLanes) {
      for (int64_t k = 0; k < p.depth; k += kLanes) {
        const int64_t lanes = least(kLanes, p.depth - k);
        Vec square[kLanes];
        GRAPHKILN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] =
              c + i < p.columns ? load(p.from + (c + i) * p.column_stride + k, lanes) : Vec{};
        }
        transpose(square);
        GRAPHKILN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < lanes) store(row(k + i) + c, square[i]);
        }
      }
    }
    return;
  }
  for (int64_t k = 0; k < p.depth; ++k) {
    const float* from = p.from + k * p.depth_stride;
    Weight* to = row(k);
    for (int64_t c = 0; c < p.columns; c += kLanes) {
      const int64_t lanes = least(kLanes, p.columns - c);
      if (p.column_stride == 1) {
        store(to + c, load(from + c, lanes));
        continue;
      }
      Vec gathered{};
      for (int64_t i = 0; i < lanes; ++i) gathered[i] = from[(c + i) * p.column_stride];
      store(to + c, gathered);
    }
  }
}

void widen(const uint16_t* from, float* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i));
}

[[gnu::flatten]] void dot_rows(const float* x, const float* rows, int64_t row_stride, int64_t count,
                               int64_t depth, float* out) {
  for (int64_t i = 0; i < count; ++i, rows += row_stride) {
    Vec sum{};
    for_vectors(depth, [&](int64_t k, int64_t lanes) {
      sum += load(x + k, lanes) * load(rows + k, lanes);
    });
    out[i] = sum_lanes(sum);
  }
}

}  // namespace

template <>
MatrixRoutines MatrixRoutines::built_for<kIsa>() {
  return {kLanes,
          int64_t{kPanelVectors} * kLanes,
          {cpu::multiply<float>, cpu::multiply<uint16_t>},
          {cpu::pack<float>, cpu::pack<uint16_t>},
          cpu::widen,
          cpu::dot_rows};
}

}  // namespace graphkiln::cpu
