#pragma once

#include <array>

#include "graph/graph.h"

namespace graphkiln {

// The sizes of a LinearAttention node that its rule has checked. Each head of the state is a matrix
// of `key_size` by `value_size`. Where an operand has fewer heads, neighbours share one.
struct LinearAttention {
  enum Input : uint8_t { kQuery, kKey, kValue, kPast, kDecay, kBeta };

  // `shapes` are those of the inputs, and empty for one that is left out.
  LinearAttention(const Node& node, const std::array<Shape, 6>& shapes);

  int64_t batch, length, key_size, value_size;
  int64_t heads, query_heads, key_heads, output_heads;
  int64_t decays, betas;  // for each token; none if the update rule has no use for them
  float scale;

  int64_t outputs_per_head() const { return output_heads / heads; }
  int64_t decays_per_head() const { return decays / heads; }

  // Where a head's part starts in each operand. `token` counts through the batch.
  int64_t query_at(int64_t token, int64_t output_head) const {
    return (token * query_heads + output_head / (output_heads / query_heads)) * key_size;
  }
  int64_t key_at(int64_t token, int64_t head) const {
    return (token * key_heads + head / (heads / key_heads)) * key_size;
  }
  int64_t value_at(int64_t token, int64_t head) const {
    return (token * heads + head) * value_size;
  }
  int64_t decay_at(int64_t token, int64_t head) const {
    return token * decays + head * decays_per_head();
  }
  int64_t beta_at(int64_t token, int64_t head) const { return token * betas + head % betas; }
  int64_t output_at(int64_t token, int64_t output_head) const {
    return (token * output_heads + output_head) * value_size;
  }
};

}  // namespace graphkiln
