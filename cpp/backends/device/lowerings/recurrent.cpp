// RNN, GRU and LSTM: one product for all the inputs, and then a few calls for each step.

#include <cmath>

#include "backends/device/lowering.h"
#include "base/system/cancellation.h"
#include "ops/nn/recurrence.h"
#include "ops/support/indexing.h"

namespace graphkiln::device {
namespace {

using enum Recurrence::Input;

Array apply(const GateFunction& function, const Array& x) {
  const double alpha = function.alpha;
  const double beta = function.beta;
  const auto below = [&](double limit, const Array& y) {
    return where(less(x, like(x, limit)), y, x);
  };
  switch (function.kind) {
    case GateFunction::Sigmoid: return sigmoid(x);
    case GateFunction::Tanh: return map("Tanh", {x});
    case GateFunction::Relu: return relu(x);
    case GateFunction::Softsign: return x / (abs(x) + 1);
    case GateFunction::Softplus: return relu(x) + map("Log1p", {exp(-abs(x))});
    case GateFunction::LeakyRelu: return below(0, x * alpha);
    case GateFunction::ThresholdedRelu: return below(alpha, like(x, 0));
    case GateFunction::Elu: return below(0, map("Expm1", {x}) * alpha);
    case GateFunction::Affine: return x * alpha + beta;
    case GateFunction::ScaledTanh: return map("Tanh", {x * beta}) * alpha;
    default: return clamp(x * alpha + beta, 0, 1);
  }
}

// One entry of the first axis.
Array entry(const Array& x, int64_t index) {
  Layout layout = x;
  layout.offset = index * x.strides[0];
  layout.shape.erase(layout.shape.begin());
  layout.strides.erase(layout.strides.begin());
  return x.with(layout);
}

// Both are [batch, hidden]. Only an LSTM has a cell.
struct State {
  Array hidden, cell;
};

// One direction of a layer.
class Direction {
 public:
  Direction(Emitter& e, const Recurrence& layer, int64_t direction)
      : layer_(layer), functions_(layer.functions[direction]) {
    const auto own = [&](size_t input) {
      return e.has(input) ? entry(e.in(input), direction) : Array{};
    };
    input_weights_ = transposed(own(kW), {1, 0});
    state_weights_ = transposed(own(kR), {1, 0});
    peepholes_ = own(kPeepholes);
    size_ = state_weights_.shape[0];
    const Array biases = own(kBias);
    if (!biases) return;
    input_bias_ = gates(biases, 0, layer.gates);
    const Array state_bias = gates(biases, layer.gates, layer.gates);
    if (layer.cell == Recurrence::Gru && layer.linear_before_reset) {
      state_bias_ = state_bias;
    } else {
      input_bias_ = input_bias_ + state_bias;
    }
  }

  // The inputs' share of the gates, as [step, batch, gate].
  Array project(const Array& x) const {
    const Array rows = reshaped(x, {x.shape[0] * x.shape[1], x.shape[2]});
    return reshaped(addmm(rows, input_weights_, input_bias_),
                    {x.shape[0], x.shape[1], input_weights_.shape[1]});
  }

  State step(const Array& share, const State& state) const {
    if (layer_.cell == Recurrence::Gru) return {step_gru(share, state.hidden)};
    const Array sums = addmm(state.hidden, state_weights_, share);
    return layer_.cell == Recurrence::Lstm ? finish_lstm(sums, state.cell)
                                           : State{activate(0, sums)};
  }

 private:
  Array gates(const Array& x, int64_t first, int64_t count = 1) const {
    return slice(x, x.rank() - 1, first * size_, count * size_);
  }

  Array activate(int function, const Array& x) const {
    const bool clips = std::isfinite(layer_.clip);
    return apply(functions_[function], clips ? clamp(x, -layer_.clip, layer_.clip) : x);
  }

  Array step_gru(const Array& share, const Array& hidden) const {
    const bool late = layer_.linear_before_reset;
    const Array recalled = late ? addmm(hidden, state_weights_, state_bias_) : Array{};
    const Array both =
        activate(0, late ? gates(share, 0, 2) + gates(recalled, 0, 2)
                         : addmm(hidden, gates(state_weights_, 0, 2), gates(share, 0, 2)));
    const Array reset = gates(both, 1);
    const Array fresh =
        activate(1, late ? multiply_add(reset, gates(recalled, 2), gates(share, 2))
                         : addmm(reset * hidden, gates(state_weights_, 2), gates(share, 2)));
    return multiply_add(gates(both, 0), hidden - fresh, fresh);
  }

  State finish_lstm(const Array& sums, const Array& before) const {
    enum Gate : uint8_t { kIn, kOut, kForget, kCandidate };
    const Array all = peepholes_ ? Array{} : activate(0, gates(sums, 0, 3));
    const auto gate = [&](Gate g, const Array& cell) {
      if (all) return gates(all, g);
      return activate(0, multiply_add(gates(peepholes_, g), cell, gates(sums, g)));
    };
    const Array in = gate(kIn, before);
    const Array kept = before * (layer_.input_forget ? like(in, 1) - in : gate(kForget, before));
    const Array cell = multiply_add(in, activate(1, gates(sums, kCandidate)), kept);
    const Array out = gate(kOut, cell);
    return {out * apply(functions_[2], cell), cell};
  }

  const Recurrence& layer_;
  const std::vector<GateFunction>& functions_;
  int64_t size_;
  Array input_weights_, state_weights_, input_bias_, state_bias_, peepholes_;
};

void recurrent(Emitter& e) {
  const Recurrence layer(e.node);
  for (size_t input = 0; input < e.node.inputs.size(); ++input) {
    if (e.has(input)) e.dims(input);
  }
  const auto batch_second = [&](const Array& x) {
    return layer.batch_first ? transposed(x, {1, 0, 2}) : x;
  };
  const Array x = batch_second(e.in(kX));
  const int64_t steps = e.rehearsing() ? 1 : x.shape[0];
  const Shape states{layer.directions, x.shape[1], e.shape(kR)[2]};
  const Array zero = like(x, 0);
  // Whether each sequence has each step, as [step, batch, 1]. There is a first, even of no steps.
  Array has_step;
  if (e.has(kLengths)) {
    const Array lengths = e.checked_indices(kLengths, states[1], [steps](const Tensor& given) {
      return sequence_lengths(given, steps);
    });
    has_step =
        less(reshaped(e.count_up(steps + 1), {steps + 1, 1, 1}), reshaped(lengths, {states[1], 1}));
  }

  const Array y = e.temporary(x.dtype, {steps, states[0], states[1], states[2]});
  const State last{e.temporary(x.dtype, states), e.temporary(x.dtype, states)};
  for (int64_t d = 0; d < layer.directions; ++d) {
    const Direction direction(e, layer, d);
    const Array shares = direction.project(x);
    const auto start = [&](size_t input) {
      if (e.has(input)) return entry(batch_second(e.in(input)), d);
      return dense(broadcast(zero, {states[1], states[2]}));
    };
    const auto if_it_has = [&](int64_t t, const Array& value, const Array& otherwise) {
      return has_step && value ? where(entry(has_step, t), value, otherwise) : value;
    };
    State state{start(kHidden), layer.cell == Recurrence::Lstm ? start(kCell) : Array{}};
    for (int64_t i = 0; i < steps; ++i) {
      check_cancelled();
      const int64_t t = layer.runs_backwards(d) ? steps - 1 - i : i;
      const State next = direction.step(entry(shares, t), state);
      copy(if_it_has(t, next.hidden, zero), entry(entry(y, t), d));
      state = {if_it_has(t, next.hidden, state.hidden), if_it_has(t, next.cell, state.cell)};
    }
    copy(steps > 0 ? if_it_has(0, state.hidden, zero) : zero, entry(last.hidden, d));
    if (state.cell) copy(steps > 0 ? if_it_has(0, state.cell, zero) : zero, entry(last.cell, d));
  }
  e.give(layer.batch_first ? transposed(y, {2, 0, 1, 3}) : y);
  e.give(batch_second(last.hidden), 1);
  e.give(batch_second(last.cell), 2);
}

const Lowerings registered{
    {"RNN", recurrent, true},
    {"GRU", recurrent, true},
    {"LSTM", recurrent, true},
};

}  // namespace
}  // namespace graphkiln::device
