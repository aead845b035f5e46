// Float32 products by Winograd's inner-product algorithm, for processors whose adders are apart
// from their multipliers. It rests on
//
//   x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1,
//
// whose last two terms belong to a row and to a column alone. Of each six steps, the middle two are
// plain and the others go in pairs, which keeps both kinds of unit full and takes the time of four.
// The second pair is (w1 - x0)(w0 - x1), so that those terms cancel where the operands have a mean.
//
// The error follows the product of the operands' norms, and not the sizes of their terms. So in
// each slice, every row and every column is *balanced*: scaled to about the same norm, by a power
// of two. A row or a panel for which that would still be much worse is summed plainly.

#ifdef __AVX512F__

#include "backends/cpu/microkernels/functions.h"
#include "backends/cpu/microkernels/gemm/float_tiles.h"

namespace graphkiln::cpu::GRAPHKILN_ISA {
namespace {

constexpr int kGroup = 6, kRows = 8;
// A packed row ends in its scale, which is NaN if it must be summed plainly, and its own term.
constexpr int64_t kScale = kPairedDepth, kTerm = kScale + 1;
static_assert(kBalanceFloats == 2 * kTileColumns && kPackedRowFloats > kTerm);

// Norms go to between this and twice this, where float16 weights still fit.
constexpr int kNormExponent = 14;
constexpr float kLeastSquare = 0x1p-110F;
// A row must spread over this share of its elements, and three at the least. Otherwise the weights
// of its zeros, or its few large elements, would drown the rest.
constexpr float kLeastSpread = 1.0F / 32;
// Its own term may be this many times a typical sum.
constexpr float kMostTerm = 4;

struct Scaling {
  Vec factor, inverse;

  // Both are zero for a norm of zero.
  explicit Scaling(Vec square) {
    const IntVec exponent = (((bits(square) >> 23) - 127) >> 1) - kNormExponent;
    factor = square > 0 ? from_bits((127 - exponent) << 23) : Vec{};
    inverse = square > 0 ? from_bits((127 + exponent) << 23) : Vec{};
  }
};

// The sign with which an element and the next one are multiplied, from each place in a group on.
constexpr float kPairSigns[kGroup + kLanes] = {1, 0, 0, 0, -1, 0,  1, 0, 0, 0, -1,
                                               0, 1, 0, 0, 0,  -1, 0, 1, 0, 0, 0};

[[gnu::flatten]] void pack_rows(const Tiles& given, float* to) {
  const Tiles tiles = given;
  const int64_t depth = tiles.taps * tiles.depth;
  const auto for_each_vector = [&](int64_t row, auto body) __attribute__((always_inline)) {
    for (int64_t tap = 0; tap < tiles.taps; ++tap) {
      const float* x = static_cast<const float*>(tiles.a[tap * tiles.rows + row]) + tiles.a_offset;
      for_vectors(tiles.depth, [&](int64_t k, int64_t lanes) __attribute__((always_inline)) {
        body(load(x + k, lanes), static_cast<uint32_t>(tap * tiles.depth + k));
      });
    }
  };
  for (int64_t top = 0; top < tiles.rows; top += kLanes, to += kLanes * kPackedRowFloats) {
    const int64_t rows = least(kLanes, tiles.rows - top);
    Vec squares[kLanes] = {};
    Vec sizes[kLanes] = {};
    for (int64_t r = 0; r < rows; ++r) {
      Vec sum{};
      Vec size{};
      for_each_vector(top + r, [&](Vec x, uint32_t) {
        sum += x * x;
        size += abs(x);
      });
      squares[r] = sum;
      sizes[r] = size;
    }
    const Vec square = sum_each(squares);
    const Vec size = sum_each(sizes);
    const Vec spread = at_least(splat(kLeastSpread * static_cast<float>(depth)), splat(3));
    IntVec usual = (size == 0) | ((square > kLeastSquare) & (square < 0x1p100F) &
                                  (size * size > spread * square));
    const Scaling scaling(usual ? square : Vec{});
    for (int64_t r = 0; r < rows; ++r) {
      Vec sum{};
      for_each_vector(top + r, [&, factor = scaling.factor[r]](Vec x, uint32_t k) {
        x *= factor;
        store(to + r * kPackedRowFloats + k, x);
        sum += x * load(kPairSigns + k % kGroup) * _mm512_maskz_movehdup_ps(0xffff, x);
      });
      squares[r] = sum;
    }
    const Vec terms = sum_each(squares);
    usual &= abs(terms) * __builtin_sqrtf(static_cast<float>(depth)) <=
             square * scaling.factor * scaling.factor * kMostTerm;
    for (int64_t r = 0; r < rows; ++r) {
      float* const row = to + r * kPackedRowFloats;
      const float* const rest = row + depth / kGroup * kGroup;  // which has no pairs
      row[kTerm] = terms[r] - (depth % kGroup >= 2 ? rest[0] * rest[1] : 0);
      row[kScale] = usual[r] != 0 ? scaling.inverse[r] : NAN;
    }
  }
}

// Whether the weights look like learned ones, to which every input matters about as much as its
// size says. Structured ones often have results far below the operands' norms, or exact ties.
template <class Weight>
bool suits_pairs(const Weight* slice, int64_t depth, int64_t width, const Vec* factors) {
  constexpr float kNorm = 1 << kNormExponent;
  const auto count = static_cast<float>(depth);
  const float typical = kNorm / __builtin_sqrtf(count);
  uint16_t matters[kPairedDepth] = {};
  IntVec has_fraction{};
  for (int v = 0; v < width / kLanes; ++v) {
    IntVec zeros{};
    IntVec small{};
    Vec lowest{};
    Vec highest{};
    Vec square{};
    for (int64_t k = 0; k < depth; ++k) {
      const Vec w = load(slice + k * width + v * kLanes) * factors[v];
      zeros -= abs(w) < typical * 0x1p-20F;
      small -= abs(w) < typical / 16;
      lowest = at_most(lowest, w);
      highest = at_least(highest, w);
      square += w * w;
      has_fraction |= (w + kRounder) - kRounder != w;
      matters[k] |= _mm512_cmplt_ps_mask(splat(typical / 12), abs(w));
    }
    const Vec peak = at_least(highest, -lowest);
    const IntVec is_masked = (zeros > 1) | (2 * small > static_cast<int32_t>(depth));
    const IntVec has_one_sign = (lowest == 0) | (highest == 0);  // as kernels and log-odds have
    const IntVec is_wave = peak * peak * count < 2.2F * square;  // a sinusoid has 2 there
    if (any((factors[v] > 0) & (is_masked | has_one_sign | is_wave))) return false;
  }
  // Weights may undo their inputs' units, and sums of whole numbers are exact.
  for (int64_t k = 0; k < depth; ++k) {
    if (matters[k] == 0) return false;
  }
  return any(has_fraction);
}

// `notes` gets each column's scale and minus its own term, or starts with NaN for a plain slice.
template <class Weight>
void balance(char* data, int64_t depth, int64_t columns, float* notes) {
  auto* const slice = reinterpret_cast<Weight*>(data);
  const int64_t width = padded(columns);
  __builtin_memset(notes, 0, kBalanceFloats * sizeof(float));
  Vec factors[kTileVectors];
  bool scales_exactly = true;
  for (int v = 0; v < width / kLanes; ++v) {
    Vec square{};
    IntVec is_used{};
    for (int64_t k = 0; k < depth; ++k) {
      const Vec w = load(slice + k * width + v * kLanes);
      square += w * w;
      is_used |= w != 0;
    }
    scales_exactly &= !any(is_used & ~((square > kLeastSquare) & (square < 0x1p30F)));
    const Scaling scaling(square);
    factors[v] = scaling.factor;
    store(notes + v * kLanes, scaling.inverse);
  }
  if (depth < kGroup || !scales_exactly || !suits_pairs(slice, depth, width, factors)) {
    notes[0] = NAN;
    return;
  }
  for (int v = 0; v < width / kLanes; ++v) {
    Weight* const column = slice + v * kLanes;
    for (int64_t k = 0; k < depth; ++k)
      store(column + k * width, load(column + k * width) * factors[v]);
    const auto w = [&](int64_t k) { return load(column + k * width); };
    Vec term{};
    for (int64_t k = 0; k + kGroup <= depth; k += kGroup)
      term += w(k + 4) * w(k + 5) - w(k) * w(k + 1);
    store(notes + kTileColumns + v * kLanes, term);
  }
}

// Zen's `vbroadcastss` would take a turn of the adders, and this takes none.
GRAPHKILN_INLINE Vec broadcast(const float& x) {
  Vec v;
  asm volatile("vpbroadcastd %1, %0" : "=v"(v) : "m"(x));
  return v;
}

// Half a group. It is in assembly for the fewest instructions: with a second thread on the core,
// their number sets the pace.
GRAPHKILN_INLINE Vec add_triple(Vec sum, bool is_second, const float& x, Vec w, const float& x0,
                                Vec x1, Vec w0, Vec w1) {
#define GRAPHKILN_TRIPLE(add, multiply)                                                  \
  asm volatile("vfmadd231ps %1%{1to16%}, %2, %0\n" add " %3%{1to16%}, %6, %%zmm30\n" add \
               " %4, %5, %%zmm31\n" multiply " %%zmm30, %%zmm31, %0"                     \
               : "+v"(sum)                                                               \
               : "m"(x), "v"(w), "m"(x0), "v"(x1), "v"(w0), "v"(w1)                      \
               : "xmm30", "xmm31")
  if (is_second) {
    GRAPHKILN_TRIPLE("vsubps", "vfnmadd231ps");
  } else {
    GRAPHKILN_TRIPLE("vaddps", "vfmadd231ps");
  }
  return sum;
}

// `Rows` rows times `Vectors` of a panel from column `left` on, or of each of `Count` panels that
// are `apart` panels from one another. One row stores nothing, and says so, if a panel is plain.
template <class Weight, int Rows, int Vectors, int Count = 1>
[[gnu::noinline]] bool multiply_pairs(const Tiles& tiles, int64_t top, int64_t left,
                                      Prefetch::Stream ahead, int64_t apart = 0) {
  constexpr int kAll = Count * Vectors;
  const int64_t depth = tiles.taps * tiles.depth;
  const int64_t stride = Vectors == kTileVectors ? kTileColumns : tiles.b_stride;
  const int64_t gap = Count > 1 ? apart * tiles.panels->panel_bytes / sizeof(Weight) : 0;
  const Weight* b[Count];
  GRAPHKILN_UNROLL
  for (int s = 0; s < Count; ++s) b[s] = reinterpret_cast<const Weight*>(tiles.b) + left + s * gap;
  const auto weights = [&](int k, int v) __attribute__((always_inline)) {
    return load(b[v / Vectors] + k * stride + v % Vectors * kLanes);
  };
  const auto advance = [&](int s, int steps) __attribute__((always_inline)) {
    const Weight* next = b[s] + steps * stride;
    asm volatile("" : "+r"(next));  // or each address gets a register, and they spill
    b[s] = next;
  };
  const auto note = [&](int which, int v) __attribute__((always_inline)) {
    return (tiles.balance + v / Vectors * apart * tiles.panels->slices * kBalanceFloats +
            which * kTileColumns + left + v % Vectors * kLanes);
  };
  const auto column = [&, first = tiles.column + left](int v) {
    return first + v / Vectors * apart * kTileColumns + v % Vectors * kLanes;
  };
  const auto for_each_sum = [](auto body) __attribute__((always_inline)) {
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      GRAPHKILN_UNROLL
      for (int v = 0; v < kAll; ++v) body(r, v);
    }
  };
  const PostOps post = tiles.post_ops;
  const int64_t count = least(Rows, tiles.rows - top);
  const int64_t c_stride = tiles.c_stride;
  float* const c = static_cast<float*>(tiles.c) + top * c_stride;
  const float* const rows = tiles.packed + top * kPackedRowFloats;

  Vec sums[Rows][kAll] = {};
  for_each_sum([&](int r, int v) __attribute__((always_inline)) {
    if (r == 0) {
      __builtin_prefetch(note(0, v));
      __builtin_prefetch(note(1, v));
    }
    // The sums come so quickly that their stores would wait for memory.
    if (Rows > 1)
      __builtin_prefetch((post.addend != nullptr ? post.addend + (top + r) * post.addend_stride
                                                 : c + r * c_stride) +
                         column(v));
  });
  const float* a = rows;
  const auto add_half = [&](int half) __attribute__((always_inline)) {
    // Two narrow tiles share a band's fetching.
    GRAPHKILN_UNROLL
    for (int i = 0; i < (Rows == 1                 ? 0
                         : Vectors == kTileVectors ? 3
                                                   : 2 - half);
         ++i, ahead.at += ahead.step)
      __builtin_prefetch(ahead.at, 0, 2);
    GRAPHKILN_UNROLL
    for (int first = 0; first < kAll; first += Vectors) {
      Vec w[3][Vectors];
      GRAPHKILN_UNROLL
      for (int k = 0; k < 3; ++k) {
        GRAPHKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) w[k][v] = weights(k, first + v);
      }
      advance(first / Vectors, 3);
      const int pair = half;
      const int single = 2 - 2 * half;
      GRAPHKILN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const float* const x = a + r * kPackedRowFloats + 3 * half;
        const Vec x1 = broadcast(x[pair + 1]);
        GRAPHKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          sums[r][first + v] = add_triple(sums[r][first + v], half == 1, x[single], w[single][v],
                                          x[pair], x1, w[pair][v], w[pair + 1][v]);
        }
      }
    }
  };
  const float* const end = rows + depth / kGroup * kGroup;
  do {
    add_half(0);
    add_half(1);
  } while ((a += kGroup) < end);
  for (; a < rows + depth; ++a) {
    for_each_sum([&](int r, int v) __attribute__((always_inline)) {
      sums[r][v] = _mm512_fmadd_ps(splat(a[r * kPackedRowFloats]), weights(0, v), sums[r][v]);
    });
    GRAPHKILN_UNROLL
    for (int s = 0; s < Count; ++s) advance(s, 1);
  }

  // Asking only now spares one row the wait for the notes.
  for (int v = 0; v < kAll && Rows == 1; v += Vectors) {
    if (__builtin_isnan(*note(0, v))) return false;
  }
  const int64_t last_lanes = least(kLanes, tiles.columns - left - (Vectors - 1) * kLanes);
  const auto lanes = [&](int v) { return Count == 1 && v + 1 == Vectors ? last_lanes : kLanes; };
  Vec scales[kAll];
  Vec bias[kAll];
  GRAPHKILN_UNROLL
  for (int v = 0; v < kAll; ++v) {
    scales[v] = load(note(0, v));
    bias[v] = post.bias != nullptr ? load(post.bias + column(v), lanes(v)) : Vec{};
  }
  GRAPHKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const float* const row = rows + r * kPackedRowFloats;
    if (r >= count || __builtin_isnan(row[kScale])) continue;
    GRAPHKILN_UNROLL
    for (int v = 0; v < kAll; ++v) {
      Vec sum = _mm512_fmadd_ps((sums[r][v] - row[kTerm] + load(note(1, v))) * scales[v],
                                splat(row[kScale]), bias[v]);
      if (post.addend != nullptr)
        sum += load(post.addend + (top + r) * post.addend_stride + column(v), lanes(v));
      store(c + r * c_stride + column(v), clamp(sum, post.low, post.high), lanes(v));
    }
  }
  return true;
}

GRAPHKILN_INLINE bool is_plain(const Tiles& tiles, int64_t row) {
  return __builtin_isnan(tiles.packed[row * kPackedRowFloats + kScale]);
}

// Takes the whole tiles from `top` on, and returns where they end. The last may have one row too
// many, which it does not store.
template <class Weight, int Rows, int Vectors>
GRAPHKILN_INLINE int64_t multiply_bands(const Tiles& tiles, int64_t top) {
  const int64_t depth = tiles.taps * tiles.depth;
  for (; top + Rows - (Rows > 1 ? 1 : 0) <= tiles.rows; top += Rows) {
    int64_t plain = top;
    while (plain < least(top + Rows, tiles.rows) && is_plain(tiles, plain)) ++plain;
    if (plain == least(top + Rows, tiles.rows)) continue;
    Prefetch::Stream ahead = take_stream(*tiles.prefetch, depth);
    for (int64_t left = 0; left < tiles.columns; left += int64_t{Vectors} * kLanes) {
      if (Vectors == kTileVectors || tiles.columns - left > kLanes) {
        multiply_pairs<Weight, Rows, Vectors>(tiles, top, left, ahead);
      } else {
        multiply_pairs<Weight, Rows, 1>(tiles, top, left, ahead);
      }
      ahead.at += depth / 2 * ahead.step;
    }
  }
  return top;
}

// Up to `Rows` rows, given by number. The weights are finite here, so zeros can be skipped: a
// one-hot row is nearly all zeros.
template <class Weight, int Rows>
[[gnu::flatten, gnu::noinline]] void multiply_plainly(const Tiles& tiles, const int64_t* rows,
                                                      int64_t count) {
  // A narrow panel repeats its last vector.
  const int64_t last = padded(tiles.columns) - kLanes;
  const auto* b = reinterpret_cast<const Weight*>(tiles.b);
  Vec sums[Rows][kTileVectors] = {};
  for (int64_t tap = 0; tap < tiles.taps; ++tap, b += tiles.depth * tiles.b_stride) {
    const float* x[Rows];
    GRAPHKILN_UNROLL
    for (int r = 0; r < Rows; ++r)
      x[r] = static_cast<const float*>(tiles.a[tap * tiles.rows + rows[least(r, count - 1)]]) +
             tiles.a_offset;
    for (int64_t first = 0; first < tiles.depth; first += kLanes) {
      unsigned used = 0;
      GRAPHKILN_UNROLL
      for (int r = 0; r < Rows; ++r)
        used |=
            _mm512_cmpneq_ps_mask(load(x[r] + first, least(kLanes, tiles.depth - first)), Vec{});
      for (; used != 0; used &= used - 1) {
        const int64_t k = first + __builtin_ctz(used);
        GRAPHKILN_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const int64_t c = least(v * kLanes, last);
          const Vec w = load(b + k * tiles.b_stride + c) * load(tiles.balance + c);
          GRAPHKILN_UNROLL
          for (int r = 0; r < Rows; ++r)
            sums[r][v] = _mm512_fmadd_ps(splat(x[r][k]), w, sums[r][v]);
        }
      }
    }
  }
  GRAPHKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GRAPHKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const int64_t lanes = least(kLanes, tiles.columns - v * kLanes);
      const int64_t column = tiles.column + v * kLanes;
      if (r >= count || lanes <= 0) break;
      store(static_cast<float*>(tiles.c) + rows[r] * tiles.c_stride + column,
            with_post_ops(sums[r][v], tiles.post_ops, rows[r], column, lanes), lanes);
    }
  }
}

template <class Weight>
void multiply_paired(const Tiles& tiles) {
  if (__builtin_isnan(tiles.balance[0]) || tiles.taps * tiles.depth < kGroup)
    return multiply_floats<Weight, kTileRows, kTileVectors>(tiles);
  // With few rows the weights come from memory, which likes whole rows of the panel.
  const bool is_whole = tiles.columns > kTileColumns - kLanes;
  int64_t top = is_whole && tiles.rows < 3 * kRows ? 0 : multiply_bands<Weight, kRows, 2>(tiles, 0);
  if (is_whole) {
    top = multiply_bands<Weight, kRows / 2, kTileVectors>(tiles, top);
    multiply_bands<Weight, 1, kTileVectors>(tiles, top);
  } else {
    multiply_bands<Weight, 2, 2>(tiles, top);
  }
  constexpr int kTogether = 5;
  int64_t plain[kTogether];
  int64_t count = 0;
  for (int64_t row = 0; row < tiles.rows; ++row) {
    if (is_plain(tiles, row)) plain[count++] = row;
    if (count == 0 || (count < kTogether && row + 1 < tiles.rows)) continue;
    (count > 2 ? multiply_plainly<Weight, kTogether> : multiply_plainly<Weight, 2>)(tiles, plain,
                                                                                    count);
    count = 0;
  }
}

template <class Weight, int Count = Streams::kMost>
void multiply_paired_row(const Tiles& tiles, Streams streams) {
  if constexpr (Count > 1) {
    if (streams.count < Count) return multiply_paired_row<Weight, Count - 1>(tiles, streams);
  }
  const int64_t gap = streams.apart * tiles.panels->slices * kBalanceFloats;
  if (!is_plain(tiles, 0) && tiles.depth >= kGroup &&
      multiply_pairs<Weight, 1, kTileVectors, Count>(tiles, 0, 0, {}, streams.apart)) {
    return;
  }
  Tiles panel = tiles;
  panel.b_stride = kTileColumns;
  for (int s = 0; s < Count; ++s) {
    multiply_paired<Weight>(panel);
    panel.b += streams.apart * tiles.panels->panel_bytes;
    panel.balance += gap;
    panel.column += streams.apart * kTileColumns;
  }
}

template <class Weight>
constexpr MicroKernel paired_kernel(const char* name, Operands operands) {
  MicroKernel kernel = float_kernel<Weight>(name, operands);
  kernel.has_features = []() -> bool { return __builtin_cpu_is("amd"); };
  kernel.rows = kRows;
  kernel.balance = balance<Weight>;
  kernel.pack_rows = pack_rows;
  kernel.multiply = multiply_paired<Weight>;
  kernel.multiply_row = multiply_paired_row<Weight>;
  if (sizeof(Weight) < sizeof(float)) kernel.most_direct_rows = 3 * kRows;
  return kernel;
}

constexpr MicroKernel kF32 = paired_kernel<float>("f32-paired", Operands::PairedF32);
constexpr MicroKernel kBF16 = paired_kernel<BFloat16>("bf16-paired", Operands::PairedBF16);
constexpr MicroKernel kF16 = paired_kernel<Float16>("f16-paired", Operands::PairedF16);
const MicroKernelEntry f32(kF32), bf16(kBF16), f16(kF16);

}  // namespace
}  // namespace graphkiln::cpu::GRAPHKILN_ISA

#endif
