// Attention, and the rotary embedding of its queries and keys.

#include <algorithm>
#include <cmath>

#include "backends/device/fusion.h"
#include "backends/device/lowering.h"
#include "ops/attention/dot_product.h"

namespace graphkiln::device {
namespace {

using heads::Options;
using enum heads::Operand;

// No sequence is this long, and the bound keeps sums from overflowing.
constexpr int64_t kFar = int64_t{1} << 52;

// With four axes, the first of which joins all that come before the heads.
Array with_four_axes(const Array& x) {
  Shape shape = x.shape;
  if (shape.size() < 4) shape.insert(shape.begin(), 4 - shape.size(), 1);
  const int64_t batch = count_of(std::span(shape).first(shape.size() - 3));
  return reshaped(x, {batch, shape.end()[-3], shape.end()[-2], shape.back()});
}

// Which keys each query sees, from the counts that the device holds. None if it sees all.
Array seen_keys(Emitter& e, const Options& options, int64_t queries, int64_t keys) {
  const auto per_entry = [&](size_t input) {
    const Array counts = e.in(input);
    return reshaped(counts, {counts.count(), 1, 1, 1});
  };
  const auto positions_plus = [&](int64_t shift) {
    const Array own = reshaped(e.count_up(queries, shift), {queries, 1});
    return e.has(Past) ? own + per_entry(Past) : own;
  };
  Array end = e.has(Lengths) ? per_entry(Lengths) : Array{};
  if (options.right_window >= 0) {
    const Array reach = positions_plus(std::min(options.right_window, kFar) + 1);
    end = end ? map("Minimum", {reach, end}) : reach;
  }
  if (!end && options.left_window < 0) return {};
  const Array places = e.count_up(keys);
  Array before_end = end ? less(places, end) : Array{};
  if (options.left_window < 0) return before_end;
  const Array in_window = less(positions_plus(-std::min(options.left_window, kFar) - 1), places);
  return end ? before_end * in_window : in_window;
}

// What ScaledDotProductAttention cannot do is left to the node's decomposition.
void attention(Emitter& e) {
  const Options options = Options::of(e.node);
  if (options.softcap > 0 || e.has(Sink) || options.fill)
    unsupported("ScaledDotProductAttention cannot cap, sink or fill scores");
  for (const size_t input : {Query, Key, Val}) e.dims(input);
  const Shape shape = e.output_shape();
  if (shape.size() < 2) throw Emitter::UnknownRank{};
  const Array given = e.in(Query);
  const int64_t queries = shape.end()[-2];
  const int64_t keys = e.shape(Val).end()[-2];
  if (keys == 0) return e.give(broadcast(like(given, 0), shape));

  const auto operand = [&](Array x, int64_t rows) {
    Shape own = shape;
    if (options.grouped) own[1] = x.shape[1];
    own.end()[-2] = rows;
    own.back() = std::max<int64_t>(x.shape.back(), 1);
    x = x.shape.back() == 0 ? like(given, 0) : cast(x, given.dtype);
    x = with_four_axes(broadcast(x, own));
    return x.strides.back() == 1 ? x : dense(x);
  };
  const Array q = operand(given, queries);
  const Array k = operand(e.in(Key), keys);
  const Array v = operand(e.in(Val), keys);

  const bool is_causal = options.right_window == 0 && options.left_window < 0 && !e.has(Bias) &&
                         !e.has(Past) && !e.has(Lengths);
  Array mask = is_causal ? Array{} : seen_keys(e, options, queries, keys);
  if (e.has(Bias)) {
    Array bias = cast(e.in(Bias), q.dtype);
    if (shape.size() > 4) {
      Shape leading = shape;
      std::fill(leading.end() - 3, leading.end(), 1);
      bias = broadcast(bias, common_shape(leading, bias.shape));
    }
    mask = mask ? where(mask, bias, like(bias, -INFINITY)) : bias;
  }
  if (mask) mask = dense(with_four_axes(mask));

  // The heads of one token lie together, which is how the next product wants them.
  const Array y = e.temporary(q.dtype, {q.shape[0], q.shape[1], queries, v.shape[3]}, {0, 2, 1, 3});
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(q.shape[3])));
  e.call("ScaledDotProductAttention",
         {q, k, v, mask ? Argument(mask) : Argument(), 0.0, int64_t{is_causal}, scale,
          int64_t{k.shape[1] != q.shape[1]}},
         {y}, e.rehearsing() ? 0 : q.count() / q.shape[3] * keys * (q.shape[3] + v.shape[3]));
  // It gives zeros to a query that sees no key, where a softmax gives NaN.
  if (e.has(Bias) && !options.zero_hidden_rows && !options.zero_for_nan)
    accumulate(y, reduce("Amax", mask, {3}), like(y, 0));
  e.give(y);
}

// A view that has the two halves of each row as an axis of its own.
Array in_halves(const Array& x) {
  Layout layout = x;
  const int64_t half = std::exchange(layout.shape.back(), 2) / 2;
  const int64_t stride = std::exchange(layout.strides.back(), half * x.strides.back());
  layout.shape.push_back(half);
  layout.strides.push_back(stride);
  return x.with(layout);
}

void rotate(Emitter& e) {
  for (const size_t input : {0, 1, 2}) e.dims(input);
  const Array x = e.in(0);
  const Array of_low = e.in(1);
  const Array of_high = e.in(2);
  // It turns [token, head, element] in place, by the rows of a table of cosines and then sines.
  const auto by_operator = [&] {
    if (!e.can("RotaryEmbedding", x.dtype) || !e.attributes.flag("turns") || x.rank() != 4)
      return Array{};
    const Shape angles{x.shape[0], 1, x.shape[2], x.shape[3]};
    if (common_shape(angles, of_low.shape) != angles) return Array{};
    const int64_t tokens = x.shape[0] * x.shape[2];
    const Array table = dense(reshaped(broadcast(of_low, angles), {tokens, x.shape[3]}));
    Array y = e.temporary(x.dtype, x.shape, {0, 2, 1, 3});
    copy(x, y);
    const Array heads = y.with(Layout::dense({tokens, x.shape[1], x.shape[3]}));
    e.call("RotaryEmbedding",
           {e.count_up(tokens), heads, {}, table, x.shape[3], int64_t{1}, int64_t{0}, int64_t{0}},
           {});
    return y;
  };
  const auto by_products = [&] {
    const Array halves = in_halves(x);
    const size_t axis = x.rank() - 1;
    const Array y = e.temporary(x.dtype, common_shape(x.shape, of_low.shape));
    map_into(in_halves(y), "Mul", {slice(halves, axis, 0, 1), in_halves(of_low)});
    accumulate(in_halves(y), slice(halves, axis, 1, 1), in_halves(of_high));
    return y;
  };
  e.give(e.fastest("rotate", {x}, {by_operator, by_products}));
}

const Lowerings registered{
    {heads::kAttention, attention},
    {kRotate, rotate},
};

}  // namespace
}  // namespace graphkiln::device
