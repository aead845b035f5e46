// LinearAttention, a token at a time.

#include <algorithm>
#include <cmath>

#include "backends/device/lowering.h"
#include "ops/nn/linear_attention.h"

namespace graphkiln::device {
namespace {

void linear_attention(Emitter& e) {
  using enum LinearAttention::Input;
  const Shape matrices = e.output_shape(1);
  if (matrices.size() != 4) throw Emitter::UnknownRank{};
  const int64_t batch = matrices[0];
  const int64_t heads = matrices[1];
  const int64_t keys = matrices[2];
  const int64_t values = matrices[3];
  const int64_t length = size_or_stand_in(e.dims(kQuery)[1]);
  const int64_t outputs = std::max(heads, e.attributes.get<int64_t>("q_num_heads"));
  // An operand as so many vectors for each token. Neighbours share one if it has fewer.
  const auto vectors = [&](size_t input, int64_t count, int64_t size) {
    const int64_t given = ceil_div(size_or_stand_in(e.dims(input)[2]), size);
    const Array x = reshaped(cast(e.in(input), DType::Float32), {batch, length, given, 1, size});
    return reshaped(broadcast(x, {batch, length, given, ceil_div(count, given), size}),
                    {batch, length, count, size});
  };
  const float scale = e.attributes.real("scale", 0);
  const Array q = vectors(kQuery, outputs, keys) * (scale != 0 ? scale : 1 / std::sqrt(keys));
  const Array k = vectors(kKey, heads, keys);
  const Array v = vectors(kValue, heads, values);
  const int64_t decays = e.has(kDecay) && e.dims(kDecay)[2] != heads ? keys : 1;
  const Array kept = e.has(kDecay) ? exp(vectors(kDecay, heads, decays)) : Array{};
  const Array beta = e.has(kBeta) ? vectors(kBeta, heads, 1) : Array{};

  const bool traces = e.node.outputs.size() > 2;
  const Array y = e.temporary(DType::Float32, {batch, length, outputs, values});
  const Array states = traces ? e.temporary(DType::Float32, e.output_shape(2)) : Array{};
  Array state =
      e.has(kPast) ? cast(e.in(kPast), DType::Float32) : dense(broadcast(like(y, 0), matrices));
  for (int64_t t = 0; t < (e.rehearsing() ? 1 : length); ++t) {
    const auto now = [&](const Array& x, int64_t rows, int64_t columns) {
      return reshaped(slice(x, 1, t, 1), {batch, heads, rows, columns});
    };
    if (kept) state = state * now(kept, decays, 1);
    Array update = now(v, 1, values);
    if (beta) update = now(beta, 1, 1) * (update - matmul(now(k, 1, keys), state));
    state = state + now(k, keys, 1) * update;
    const Array read = matmul(now(q, outputs / heads, keys), state);
    copy(reshaped(read, {batch, 1, outputs, values}), slice(y, 1, t, 1));
    if (traces) copy(reshaped(state, {batch, 1, heads, keys, values}), slice(states, 1, t, 1));
  }
  e.give(y);
  e.give(state, 1);
  if (traces) e.give(states, 2);
}

const Lowerings registered{{"LinearAttention", linear_attention}};

}  // namespace
}  // namespace graphkiln::device
