#pragma once

// Float32 rows times panels of float32, bfloat16 or float16, for a register tile of any shape. A
// panel is row-major, with rows of whole vectors.

#include <type_traits>

#include "backends/cpu/microkernels/gemm/tiles.h"
#include "backends/cpu/microkernels/narrow_floats.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {

template <class Weight, int Rows, int Vectors>
[[gnu::noinline]] void multiply_tile(const Tiles& tiles, int64_t top) {
  Vec sums[Rows][Vectors] = {};
  const auto* b = reinterpret_cast<const Weight*>(tiles.b);
  const int64_t depth = tiles.depth;
  const int64_t b_stride = tiles.b_stride;
  auto [ahead, prefetch_step] = take_stream(*tiles.prefetch, tiles.taps * depth);
  int64_t tap = 0;
  do {
    const float* a[Rows];
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r)
      a[r] =
          static_cast<const float*>(tiles.a[tap * tiles.rows + top + r]) + tiles.a_offset + depth;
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
  } while (++tap < tiles.taps);

  const PostOps post = tiles.post_ops;
  const int64_t left = tiles.column;
  const int64_t last_lanes = tiles.columns - (Vectors - 1) * kLanes;
  const auto for_each_sum = [&](auto body) __attribute__((always_inline)) {
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v)
        body(sums[r][v], r, v * kLanes, v + 1 < Vectors ? kLanes : last_lanes);
    }
  };
  if (post.bias != nullptr) {
    for_each_sum([&](Vec& sum, int, int column, int64_t lanes) __attribute__((always_inline)) {
      sum += load(post.bias + left + column, lanes);
    });
  }
  if (post.addend != nullptr) {
    const float* const addend = post.addend + top * post.addend_stride + left;
    for_each_sum([&](Vec& sum, int row, int column, int64_t lanes) __attribute__((always_inline)) {
      sum += load(addend + row * post.addend_stride + column, lanes);
    });
  }
  const int64_t c_stride = tiles.c_stride;
  float* const c = static_cast<float*>(tiles.c) + top * c_stride + left;
  for_each_sum([&](Vec& sum, int row, int column, int64_t lanes) __attribute__((always_inline)) {
    store(c + row * c_stride + column, clamp(sum, post.low, post.high), lanes);
  });
}

template <class Weight, int Rows, int Vectors>
GRAPHKILN_INLINE void multiply_rows(const Tiles& tiles, int64_t top, int64_t rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_rows<Weight, Rows - 1, Vectors>(tiles, top, rows);
  }
  multiply_tile<Weight, Rows, Vectors>(tiles, top);
}

template <class Weight, int Rows, int Vectors>
void multiply_floats(const Tiles& tiles) {
  if constexpr (Vectors > 1) {
    if (tiles.columns <= (Vectors - 1) * kLanes)
      return multiply_floats<Weight, Rows, Vectors - 1>(tiles);
  }
  // Two tiles of middling height are faster than a full one and a flat one.
  for (int64_t top = 0, rows = 0; top < tiles.rows; top += rows) {
    const int64_t rest = tiles.rows - top;
    rows = rest <= Rows ? rest : rest < 2 * Rows ? (rest + 1) / 2 : Rows;
    multiply_rows<Weight, Rows, Vectors>(tiles, top, rows);
  }
}

// The `v`-th vector of a panel's row, though its lanes may be mixed with its neighbour's. Loads of
// whole cache lines keep more of those on their way from memory.
template <class Weight>
GRAPHKILN_INLINE Vec load_mixed(const Weight* row, int v) {
  if constexpr (kIsa == Isa::Avx512 && std::is_same_v<Weight, BFloat16>) {
    const auto words = load_as<WordVec>(row + v / 2 * 2 * kLanes);
    return Vec(v % 2 == 0 ? words << 16 : words & 0xffff0000);
  }
  return load(row + v * kLanes);
}

// Puts the lanes of two such neighbours in order.
template <class Weight>
GRAPHKILN_INLINE void unmix(Vec& even, Vec& odd) {
  if constexpr (kIsa == Isa::Avx512 && std::is_same_v<Weight, BFloat16>) {
    [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
      const Vec first = __builtin_shufflevector(even, odd, (I / 2 + I % 2 * kLanes)...);
      odd = __builtin_shufflevector(even, odd, ((I + kLanes) / 2 + I % 2 * kLanes)...);
      even = first;
    }(std::make_integer_sequence<int, kLanes>());
  }
}

template <class Weight, int Vectors, int Count = Streams::kMost>
void multiply_float_row(const Tiles& tiles, Streams streams) {
  if constexpr (Count > 1) {
    if (streams.count < Count)
      return multiply_float_row<Weight, Vectors, Count - 1>(tiles, streams);
  }
  Vec sums[Count][Vectors] = {};
  const int64_t gap = streams.apart * tiles.panels->panel_bytes / sizeof(Weight);
  const auto* b = reinterpret_cast<const Weight*>(tiles.b);
  const float* a = static_cast<const float*>(tiles.a[0]) + tiles.a_offset;
  for (const float* const end = a + tiles.depth; a < end; ++a, b += Vectors * kLanes) {
    GRAPHKILN_UNROLL
    for (int s = 0; s < Count; ++s) {
      GRAPHKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[s][v] += *a * load_mixed(b + s * gap, v);
    }
  }
  GRAPHKILN_UNROLL
  for (int s = 0; s < Count; ++s) {
    GRAPHKILN_UNROLL
    for (int v = 0; v + 1 < Vectors; v += 2) unmix<Weight>(sums[s][v], sums[s][v + 1]);
  }
  GRAPHKILN_UNROLL
  for (int s = 0; s < Count; ++s) {
    GRAPHKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t column = tiles.column + (s * streams.apart * Vectors + v) * kLanes;
      store(static_cast<float*>(tiles.c) + column,
            with_post_ops(sums[s][v], tiles.post_ops, 0, column, kLanes));
    }
  }
}

template <class Weight>
void pack_floats(const Panels& panels, const PanelSource& source, int64_t columns, char* panel) {
  const PanelSource s = source;
  const auto* const data = static_cast<const float*>(s.data);
  const int64_t depth = panels.depth;
  const int64_t channels = depth / s.taps;
  const auto row = [&](int64_t k) {
    return reinterpret_cast<Weight*>(panel) +
           (s.taps == 1 ? k : k % s.taps * channels + k / s.taps) * padded(columns);
  };
  if (s.depth_stride == 1 && s.column_stride != 1) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      for (int64_t k = 0; k < depth; k += kLanes) {
        const int64_t lanes = least(kLanes, depth - k);
        Vec square[kLanes];
        GRAPHKILN_UNROLL
        for (int i = 0; i < kLanes; ++i)
          square[i] = c + i < columns ? load(data + (c + i) * s.column_stride + k, lanes) : Vec{};
        transpose(square);
        GRAPHKILN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < lanes) store(row(k + i) + c, square[i]);
        }
      }
    }
    return;
  }
  for (int64_t k = 0; k < depth; ++k) {
    const float* from = data + k * s.depth_stride;
    Weight* to = row(k);
    for (int64_t c = 0; c < columns; c += kLanes) {
      const int64_t lanes = least(kLanes, columns - c);
      if (s.column_stride == 1) {
        store(to + c, load(from + c, lanes));
        continue;
      }
      Vec gathered{};
      for (int64_t i = 0; i < lanes; ++i) gathered[i] = from[(c + i) * s.column_stride];
      store(to + c, gathered);
    }
  }
}

template <class Weight, int Vectors>
void widen_floats(const Panels&, const char* panel, int64_t columns, int64_t first, int64_t count,
                  float* to) {
  const int64_t width = padded(columns);
  const auto* from = reinterpret_cast<const Weight*>(panel) + first * width;
  for (int64_t k = 0; k < count; ++k, from += width, to += Vectors * kLanes) {
    GRAPHKILN_UNROLL
    for (int c = 0; c < Vectors * kLanes; c += kLanes) {
      if (c < width) store(to + c, load(from + c));
    }
  }
}

template <class Weight, int Columns>
void unpack_column(const Panels& p, int64_t column, float* to) {
  const int64_t width = padded(least(Columns, p.columns - column / Columns * Columns));
  const auto* from = reinterpret_cast<const Weight*>(p.data + column / Columns * p.panel_bytes);
  for_vectors(p.depth, [&](int64_t k, int64_t lanes) {
    Weight gathered[kLanes] = {};
    for (int64_t i = 0; i < lanes; ++i) gathered[i] = from[(k + i) * width + column % Columns];
    store(to + k, load(gathered), lanes);
  });
}

template <class Weight, int Rows = kTileRows, int Vectors = kTileVectors>
constexpr MicroKernel float_kernel(const char* name, Operands operands, int priority = 0) {
  return {.name = name,
          .operands = operands,
          .priority = priority,
          .isa = kIsa,
          .rows = Rows,
          .columns = int64_t{Vectors} * kLanes,
          .lanes = kLanes,
          .weight_bits = 8 * sizeof(Weight),
          .accumulates = true,
          .panel_bytes = [](const Panels& panels, int64_t columns) -> int64_t {
            return panels.depth * padded(columns) * sizeof(Weight);
          },
          .pack = pack_floats<Weight>,
          .multiply = multiply_floats<Weight, Rows, Vectors>,
          .multiply_row = multiply_float_row<Weight, Vectors>,
          .widen = widen_floats<Weight, Vectors>,
          .unpack_column = unpack_column<Weight, Vectors * kLanes>,
          // Widening in registers competes with the arithmetic, so many tiles share the work.
          .most_direct_rows = sizeof(Weight) < sizeof(float) ? 7 * Rows : INT64_MAX};
}

}  // namespace graphkiln::cpu::GRAPHKILN_ISA
