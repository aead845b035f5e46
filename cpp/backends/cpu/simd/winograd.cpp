#include "backends/cpu/simd/winograd.h"

#include "backends/cpu/simd/vec.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

// One axis of each transform, in place, for the points 0, 1, -1, (2, -2,) and infinity.
GRAPHKILN_INLINE void spread(Vec (&d)[4]) {
  const Vec one = d[1];
  d[0] -= d[2];
  d[1] += d[2];
  d[2] -= one;
  d[3] -= one;
}

GRAPHKILN_INLINE void spread(Vec (&d)[6]) {
  const Vec even_one = d[4] - 4 * d[2];
  const Vec odd_one = d[3] - 4 * d[1];
  const Vec even_two = d[4] - d[2];
  const Vec odd_two = d[3] - d[1];
  d[0] = 4 * d[0] - 5 * d[2] + d[4];
  d[5] = 4 * d[1] - 5 * d[3] + d[5];
  d[1] = even_one + odd_one;
  d[2] = even_one - odd_one;
  d[3] = even_two + 2 * odd_two;
  d[4] = even_two - 2 * odd_two;
}

GRAPHKILN_INLINE void gather(Vec (&m)[4]) {
  m[0] += m[1] + m[2];
  m[1] += m[3] - m[2];
}

GRAPHKILN_INLINE void gather(Vec (&m)[6]) {
  const Vec sum_one = m[1] + m[2];
  const Vec gap_one = m[1] - m[2];
  const Vec sum_two = m[3] + m[4];
  const Vec gap_two = m[3] - m[4];
  m[0] += sum_one + sum_two;
  m[1] = gap_one + 2 * gap_two;
  m[2] = sum_one + 4 * sum_two;
  m[3] = gap_one + 8 * gap_two + m[5];
}

GRAPHKILN_INLINE int64_t pixel_at(const Patch& p, int y, int x) {
  return p.origin + y * p.row_step + x * p.column_step;
}

// Reads a square, transforms its columns and then its first `Kept` rows, and writes those.
template <int Side, int Kept, class Read, class Transform, class Write>
GRAPHKILN_INLINE void transform_square(Read read, Transform transform, Write write) {
  Vec square[Kept][Side];
  GRAPHKILN_UNROLL
  for (int x = 0; x < Side; ++x) {
    Vec column[Side];
    GRAPHKILN_UNROLL
    for (int y = 0; y < Side; ++y) column[y] = read(y, x);
    transform(column);
    GRAPHKILN_UNROLL
    for (int y = 0; y < Kept; ++y) square[y][x] = column[y];
  }
  GRAPHKILN_UNROLL
  for (int y = 0; y < Kept; ++y) {
    transform(square[y]);
    GRAPHKILN_UNROLL
    for (int x = 0; x < Kept; ++x) write(y, x, square[y][x]);
  }
}

template <int Side>
[[gnu::flatten]] void input(const float* image, const Patch& patch, float* to, int64_t stride) {
  const Patch p = patch;
  uint64_t inside = 0;
  for (int64_t y = p.top; y < p.bottom && p.left < p.right; ++y) {
    inside |= ((uint64_t{1} << p.right) - (uint64_t{1} << p.left)) << (y * Side);
  }
  for_vectors(p.channels, [&](int64_t c, int64_t lanes) {
    transform_square<Side, Side>(
        [&](int y, int x) {
          if ((inside >> (y * Side + x) & 1) == 0) return Vec{};
          return load(image + (pixel_at(p, y, x) * p.channels + c), lanes);
        },
        [](auto& line) { spread(line); },
        [&](int y, int x, Vec value) { store(to + (y * Side + x) * stride + c, value); });
  });
}

template <int Side>
[[gnu::flatten]] void output(const float* from, int64_t stride, const Patch& patch,
                             const Finish& last_steps, float* image) {
  const Patch p = patch;
  const Finish finish = last_steps;
  for_vectors(p.channels, [&](int64_t c, int64_t lanes) {
    transform_square<Side, Side - 2>(
        [&](int y, int x) { return load(from + (y * Side + x) * stride + c, lanes); },
        [](auto& line) { gather(line); },
        [&](int y, int x, Vec value) {
          if (y >= p.bottom || x >= p.right) return;
          const int64_t pixel = pixel_at(p, y, x);
          store(image + pixel * p.channels + c, finished(value, finish, pixel, c, lanes), lanes);
        });
  });
}

}  // namespace

template <>
WinogradRoutines WinogradRoutines::built_for<kIsa>() {
  return {{input<4>, output<4>}, {input<6>, output<6>}};
}

}  // namespace graphkiln::cpu
