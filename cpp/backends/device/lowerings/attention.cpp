// Attention, and the rotary embedding of its queries and keys.

#include <algorithm>
#include <cmath>

#include "backends/device/decoding.h"
#include "backends/device/fusion.h"
#include "backends/device/lowering.h"
#include "ops/attention/dot_product.h"

namespace graphkiln::device {
namespace {

using heads::Options;
using enum heads::Operand;

// No sequence is this long, and the bound keeps sums from overflowing.
constexpr int64_t kFar = int64_t{1} << 52;
// Without a mask, ATen's CPU kernel gives zeros for a row of NaN that is shorter than a vector.
constexpr int64_t kFewestUnmaskedKeys = 16;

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

// Whether each position of keys or values is below its entry's length.
Array within(const Array& lengths, int64_t positions) {
  return less(reshaped(lengths.emitter->count_up(positions), {positions, 1}),
              reshaped(lengths, {lengths.count(), 1, 1, 1}));
}

Array zeros_unless(const Array& condition, const Array& x) {
  return where(condition, x, like(x, 0));
}

void clear_padding(Emitter& e) {
  using namespace padding;
  // A cache that is full up to its rounding needs no copy.
  const Tensor* lengths = e.has(UnroundedLengths) ? e.contents(UnroundedLengths) : nullptr;
  const auto is_full = [&](int64_t length) { return length >= e.shape(UnroundedKeys)[2]; };
  const bool has_padding = lengths == nullptr || !std::ranges::all_of(lengths->to_ints(), is_full);
  Array valid;
  for (const size_t i : {Keys, Vals}) {
    const Array x = e.in(i);
    if (has_padding && (!valid || valid.shape[2] != x.shape[2]))
      valid = within(e.in(Counts), x.shape[2]);
    e.give(has_padding ? zeros_unless(valid, x) : broadcast(x, e.output_shape(i)), i);
  }
}

Array row_of_zeros(const Array& x, int64_t length) {
  return x.emitter->constant(Tensor::zeros(x.dtype, {1, 1, 1, length}));
}

// What `y` would be had weights of NaN been zero. A softmax makes a whole row NaN or none of it, so
// such a row becomes the product of zeros and `v`. That product is NaN in just the columns where
// `v` is not finite, which are also the only ones where another row can be NaN.
Array guarded(const Array& y, const Array& v) {
  const int64_t shared = std::max<int64_t>(v.shape[1], 1);
  const Array groups =
      reshaped(y, {y.shape[0], shared, y.shape[1] / shared, y.shape[2], y.shape[3]});
  const Array unweighted = matmul(row_of_zeros(v, v.shape[2]), v);
  const Array kept = where(equal(groups, groups), groups,
                           reshaped(unweighted, {y.shape[0], shared, 1, 1, y.shape[3]}));
  return reshaped(kept, y.shape);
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
                         !e.has(Past) && !e.has(Lengths) && keys >= kFewestUnmaskedKeys;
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
  if (!mask && keys < kFewestUnmaskedKeys) mask = row_of_zeros(q, keys);
  if (mask) mask = dense(with_four_axes(mask));
  // Ahead of this node, `kClearPadding` will need these.
  if (e.rehearsing() && e.has(Lengths)) {
    for (const size_t input : {Key, Val}) zeros_unless(within(e.in(Lengths), keys), e.in(input));
  }

  // The heads of one token lie together, which is how the next product wants them.
  Array y = e.temporary(q.dtype, {q.shape[0], q.shape[1], queries, v.shape[3]}, {0, 2, 1, 3});
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(q.shape[3])));
  e.call("ScaledDotProductAttention",
         {q, k, v, mask ? Argument(mask) : Argument(), 0.0, int64_t{is_causal}, scale,
          int64_t{k.shape[1] != q.shape[1]}},
         {y}, e.rehearsing() ? 0 : q.count() / q.shape[3] * keys * (q.shape[3] + v.shape[3]));
  // It gives weights of zero to a query that sees no key. A softmax gives NaN, and the standard's
  // Attention a result of zero whatever the operands hold.
  if (options.zero_for_nan) y = guarded(y, v);
  if (options.zero_hidden_rows && mask) {
    const Array top = reduce("Amax", mask, {3});
    y = top.dtype == DType::UInt8 ? zeros_unless(top, y)
                                  : where(equal(top, like(top, -INFINITY)), like(y, 0), y);
  } else if (e.has(Bias) && !options.zero_for_nan) {
    accumulate(y, reduce("Amax", mask, {3}), like(y, 0));
  }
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
    {kClearPadding, clear_padding},
    {kRotate, rotate},
};

}  // namespace
}  // namespace graphkiln::device
