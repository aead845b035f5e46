#include "backends/cpu/microkernels/rows.h"

#include "backends/cpu/microkernels/functions.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

// Folds `term(index, lanes)` over a row in four chains, which hides the latency of `combine`.
template <class Term, class Combine>
GRAPHKILN_INLINE float fold_row(int64_t count, float identity, Term term, Combine combine) {
  Vec chains[] = {splat(identity), splat(identity), splat(identity), splat(identity)};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    GRAPHKILN_UNROLL
    for (int c = 0; c < 4; ++c) chains[c] = combine(chains[c], term(i + c * kLanes, kLanes));
  }
  for (; i < count; i += kLanes) {
    const int64_t lanes = least(kLanes, count - i);
    chains[0] = combine(chains[0], first_lanes(lanes) ? term(i, lanes) : splat(identity));
  }
  return fold_lanes(combine(combine(chains[0], chains[1]), combine(chains[2], chains[3])), combine);
}

template <class Term>
GRAPHKILN_INLINE float sum_row(int64_t count, Term term) {
  return fold_row(count, 0, term, [](Vec a, Vec b) { return a + b; });
}

[[gnu::flatten]] float exponentiate(const float* x, float* y, int64_t count) {
  const auto element = [&](int64_t i, int64_t lanes) { return load(x + i, lanes); };
  const float top = fold_row(count, -INFINITY, element, at_least);
  return sum_row(count, [&](int64_t i, int64_t lanes) {
    const Vec power = decay(element(i, lanes) - top);
    store(y + i, power, lanes);
    return power;
  });
}

[[gnu::flatten]] void log_softmax(const float* x, float* y, int64_t count) {
  const auto element = [&](int64_t i, int64_t lanes) { return load(x + i, lanes); };
  const float top = fold_row(count, -INFINITY, element, at_least);
  // The 1 of the largest element is left out of the sum, where it would swamp a small rest.
  const float tops = sum_row(
      count, [&](int64_t i, int64_t lanes) { return element(i, lanes) == top ? splat(1) : Vec{}; });
  const float rest = sum_row(count, [&](int64_t i, int64_t lanes) {
    const Vec gap = element(i, lanes) - top;
    return gap == 0 ? Vec{} : exp(gap);
  });
  const float shift = __builtin_log1pf(tops - 1 + rest);
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    store(y + i, element(i, lanes) - top - shift, lanes);
  });
}

[[gnu::flatten]] void scale(const float* x, float factor, float* y, int64_t count) {
  for_vectors(count,
              [&](int64_t i, int64_t lanes) { store(y + i, load(x + i, lanes) * factor, lanes); });
}

[[gnu::flatten]] void normalize(const float* x, const float* scale, const float* bias,
                                float epsilon, bool centre, float* y, int64_t count) {
  const auto size = static_cast<float>(count);
  const auto element = [&](int64_t i, int64_t lanes) { return load(x + i, lanes); };
  // Two passes: a one-pass variance cancels when the mean is large.
  const float mean = centre ? sum_row(count, element) / size : 0;
  const float squares = sum_row(count, [&](int64_t i, int64_t lanes) {
    const Vec deviation = element(i, lanes) - mean;
    return deviation * deviation;
  });
  const float factor = 1 / __builtin_sqrtf(squares / size + epsilon);
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    const Vec shift = bias != nullptr ? load(bias + i, lanes) : Vec{};
    store(y + i, (element(i, lanes) - mean) * factor * load(scale + i, lanes) + shift, lanes);
  });
}

[[gnu::flatten]] void divide_by_norm(const float* x, float floor, float ceiling, float* y,
                                     int64_t count) {
  const float squares = sum_row(count, [&](int64_t i, int64_t lanes) {
    const Vec element = load(x + i, lanes);
    return element * element;
  });
  float norm = __builtin_sqrtf(squares);
  // In float64 the squares neither overflow nor vanish.
  if (squares < 1e-24F || squares == INFINITY) {
    double wide = 0;
    for (int64_t i = 0; i < count; ++i) wide += static_cast<double>(x[i]) * x[i];
    norm = static_cast<float>(__builtin_sqrt(wide));
  }
  const Vec divisor = clamp(splat(norm), floor, ceiling);
  for_vectors(count,
              [&](int64_t i, int64_t lanes) { store(y + i, load(x + i, lanes) / divisor, lanes); });
}

template <class Combine>
[[gnu::flatten]] void fold_with(Combine combine, float identity, const float* x, int64_t count,
                                int64_t stride, int64_t columns, float divisor, float* y) {
  if (stride == 1) {
    *y = fold_row(
             count, identity, [&](int64_t i, int64_t lanes) { return load(x + i, lanes); },
             combine) /
         divisor;
    return;
  }
  for_vectors(columns, [&](int64_t c, int64_t lanes) {
    Vec even = splat(identity);
    Vec odd = count % 2 == 1 ? load(x + c, lanes) : even;
    for (int64_t row = count % 2; row < count; row += 2) {
      even = combine(even, load(x + row * stride + c, lanes));
      odd = combine(odd, load(x + (row + 1) * stride + c, lanes));
    }
    store(y + c, combine(even, odd) / divisor, lanes);
  });
}

void fold(Fold kind, const float* x, int64_t count, int64_t stride, int64_t columns, float divisor,
          float* y) {
  const auto with = [&](auto combine, float identity) {
    fold_with(combine, identity, x, count, stride, columns, divisor, y);
  };
  switch (kind) {
    case Fold::Sum: return with([](Vec a, Vec b) { return a + b; }, 0);
    case Fold::Max: return with([](Vec a, Vec b) { return larger(a, b); }, -INFINITY);
    case Fold::Min: return with([](Vec a, Vec b) { return smaller(a, b); }, INFINITY);
  }
}

[[gnu::flatten]] void moments(const float* x, int64_t count, int64_t stride, int64_t columns,
                              float* means, float* squares) {
  const auto size = static_cast<float>(count);
  const auto square = [](Vec v) { return v * v; };
  if (stride == 1) {
    const float mean =
        sum_row(count, [&](int64_t i, int64_t lanes) { return load(x + i, lanes); }) / size;
    *squares =
        sum_row(count, [&](int64_t i, int64_t lanes) { return square(load(x + i, lanes) - mean); });
    *means = mean;
    return;
  }
  // Along the rows, as the prefetcher goes, and four at a time.
  const auto sum_down = [&](const float* centres, auto term, float* sums) {
    for_vectors(columns, [&](int64_t c, int64_t lanes) { store(sums + c, Vec{}, lanes); });
    for (int64_t row = 0; row < count;) {
      const bool four = row + 4 <= count;
      for_vectors(columns, [&](int64_t c, int64_t lanes) {
        const Vec centre = load(centres + c, lanes);
        const auto at = [&](int64_t r) { return term(load(x + r * stride + c, lanes) - centre); };
        const Vec sum = four ? (at(row) + at(row + 1)) + (at(row + 2) + at(row + 3)) : at(row);
        store(sums + c, load(sums + c, lanes) + sum, lanes);
      });
      row += four ? 4 : 1;
    }
  };
  // Distances from the first row, whose sum rounds less than that of large numbers.
  sum_down(x, [](Vec v) { return v; }, means);
  for_vectors(columns, [&](int64_t c, int64_t lanes) {
    store(means + c, load(x + c, lanes) + load(means + c, lanes) / size, lanes);
  });
  sum_down(means, square, squares);
}

[[gnu::flatten]] void rotate(RotaryPairs x, RotaryPairs cos, RotaryPairs sin, RotaryPairs y,
                             int64_t rows, int64_t pairs) {
  for (int64_t row = 0; row < rows; ++row) {
    for_vectors(pairs, [&](int64_t i, int64_t lanes) {
      const auto at = [&](const RotaryPairs& h, int64_t side) {
        return h.data + row * h.row_stride + side * h.second + i;
      };
      const Vec low = load(at(x, 0), lanes);
      const Vec high = load(at(x, 1), lanes);
      store(at(y, 0), low * load(at(cos, 0), lanes) - high * load(at(sin, 0), lanes), lanes);
      store(at(y, 1), high * load(at(cos, 1), lanes) + low * load(at(sin, 1), lanes), lanes);
    });
  }
}

}  // namespace

template <>
RowRoutines built_for<RowRoutines, kIsa>() {
  return {exponentiate, log_softmax, scale, normalize, divide_by_norm, fold, moments, rotate};
}

}  // namespace graphkiln::cpu
