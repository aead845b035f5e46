#pragma once

#include <array>

#include "graph/graph.h"

namespace graphkiln {

// How a token's scores pick its experts, and their shares of its result.
struct Routing {
  int64_t k = 1;
  bool normalizes = false;

  // The shares are the softmax of the scores, or else `weights`, which may be null.
  void choose(int64_t tokens, int64_t experts, const float* scores, const float* weights,
              int64_t* chosen, float* shares) const;
};

// The options of a MoE or QMoE node, and where its inputs are.
struct Experts {
  static constexpr size_t kAbsent = SIZE_MAX;
  enum class Activation : uint8_t { Relu, Gelu, Silu, Identity, Relu2, SwiGLU, GeGLU };

  // Some columns of a projection: `first`, and each `step`-th after it.
  struct Columns {
    int64_t first, step;
  };
  // Its weights have the shape [experts, columns, depth / per_element].
  struct Projection {
    size_t weights, bias, scales = kAbsent, zeros = kAbsent;
    int64_t bits = 0;  // none for floats
    int64_t per_element() const { return bits > 0 ? 8 / bits : 1; }
  };

  explicit Experts(const Node& node);

  Routing routing;
  Activation activation;
  float alpha, beta, limit;
  // An expert gives down(activation(gate(x)) * up(x)). If `fusion` is not zero, `up` is `gate`.
  Projection gate, up, down;
  bool has_up;
  int64_t fusion = 0, block = 0;
  size_t router_weights = kAbsent;

  Columns gate_columns() const { return {0, fusion == 1 ? 2 : 1}; }
  Columns up_columns(int64_t width) const {
    return fusion == 1 ? Columns{1, 2} : Columns{fusion == 2 ? width : 0, 1};
  }
};

// The zero points that go with these scales, in float32 and in the same order, if there are any.
Tensor expert_zero_points(const Tensor& zeros, const Shape& scales, int64_t bits);

}  // namespace graphkiln
