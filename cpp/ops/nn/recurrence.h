#pragma once

#include <vector>

#include "graph/graph.h"

namespace graphkiln {

// A function that a recurrent layer applies to its gates or its state.
struct GateFunction {
  enum Kind : uint8_t {
    Sigmoid,
    Tanh,
    Relu,
    Softsign,
    Softplus,
    LeakyRelu,
    ThresholdedRelu,
    Elu,
    Affine,
    ScaledTanh,
    HardSigmoid
  };
  Kind kind;
  float alpha = 0, beta = 0;

  bool operator==(const GateFunction&) const = default;
};

// The checked attributes of an RNN, a GRU or an LSTM.
struct Recurrence {
  enum Cell : uint8_t { Rnn, Gru, Lstm };
  enum Input : uint8_t { kX, kW, kR, kBias, kLengths, kHidden, kCell, kPeepholes };

  explicit Recurrence(const Node& node);

  bool runs_backwards(int64_t direction) const { return reverse || direction == 1; }

  Cell cell;
  int64_t gates, directions;
  bool reverse, batch_first, linear_before_reset, input_forget;
  float clip;  // infinite if there is none
  // The standard's f, g and h, as many as the cell uses, for each direction.
  std::vector<std::vector<GateFunction>> functions;
};

}  // namespace graphkiln
