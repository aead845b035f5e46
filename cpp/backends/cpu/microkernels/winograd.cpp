#include "backends/cpu/microkernels/winograd.h"

#include "backends/cpu/microkernels/vec.h"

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
          return load(image + (p.pixel(y, x) * p.channels + c), lanes);
        },
        [](auto& line) { spread(line); },
        [&](int y, int x, Vec value) { store(to + (y * Side + x) * stride + c, value); });
  });
}

template <int Side>
[[gnu::flatten]] void output(const float* from, int64_t stride, const Patch& patch,
                             const PostOps& given, float* image) {
  const Patch p = patch;
  const PostOps post_ops = given;
  for_vectors(p.channels, [&](int64_t c, int64_t lanes) {
    transform_square<Side, Side - 2>(
        [&](int y, int x) { return load(from + (y * Side + x) * stride + c, lanes); },
        [](auto& line) { gather(line); },
        [&](int y, int x, Vec value) {
          if (y >= p.bottom || x >= p.right) return;
          const int64_t pixel = p.pixel(y, x);
          store(image + pixel * p.channels + c, with_post_ops(value, post_ops, pixel, c, lanes),
                lanes);
        });
  });
}

// Along one axis, the three taps from the points 0, 1, -1 and infinity.
template <int Side>
GRAPHKILN_INLINE void solve(Vec (&u)[Side]) {
  u[0] *= Side == 4 ? 1.0F : 4.0F;
  u[1] = (u[1] - u[2]) * (Side == 4 ? 1.0F : -3.0F);
  u[2] = u[Side - 1];
}

template <int Side>
[[gnu::flatten]] void recover(const float* from, int64_t stride, float* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec taps[9];
    Vec total{};
    transform_square<Side, 3>(
        [&](int y, int x) { return load(from + (y * Side + x) * stride + i); },
        [](auto& line) { solve(line); },
        [&](int y, int x, Vec tap) { total += abs(taps[y * 3 + x] = tap); });
    // What is mere rounding was a zero, and must stay one beside a huge input.
    for (int tap = 0; tap < 9; ++tap)
      store(to + tap * count + i, abs(taps[tap]) < total * 0x1p-21F ? Vec{} : taps[tap]);
  }
}

[[gnu::flatten]] void energies(const float* image, const float* gains, int64_t channels,
                               int64_t pixels, float* to) {
  // Several pixels at once hide the latency of the sums, and share the work of adding up lanes.
  for (int64_t first = 0; first < pixels; first += kLanes) {
    const int64_t count = least(kLanes, pixels - first);
    Vec sums[kLanes] = {};
    for_vectors(channels, [&](int64_t c, int64_t lanes) {
      const Vec gain = load(gains + c, lanes);
      GRAPHKILN_UNROLL
      for (int p = 0; p < kLanes; ++p) {
        const Vec x = load(image + (first + least(p, count - 1)) * channels + c, lanes);
        sums[p] += x * x * gain;
      }
    });
    transpose(sums);
    GRAPHKILN_UNROLL
    for (int lane = 1; lane < kLanes; ++lane) sums[0] += sums[lane];
    store(to + first, sums[0], count);
  }
}

[[gnu::flatten]] void add_squares(const float* x, float* sums, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    store(sums + i, load(sums + i, lanes) + load(x + i, lanes) * load(x + i, lanes), lanes);
  });
}

}  // namespace

template <>
WinogradRoutines built_for<WinogradRoutines, kIsa>() {
  return {
      {input<4>, output<4>, recover<4>}, {input<6>, output<6>, recover<6>}, energies, add_squares};
}

}  // namespace graphkiln::cpu
