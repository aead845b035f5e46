// RNN, GRU and LSTM. They differ only in one step of one sequence.

#include <cmath>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "ops/core/call.h"
#include "ops/nn/recurrence.h"
#include "ops/support/indexing.h"
#include "ops/support/operands.h"
#include "ops/support/panel.h"

namespace graphkiln {
namespace {

using enum Recurrence::Input;

void infer_recurrent(Inference& rule) {
  const Recurrence layer(rule.node);
  for (const size_t input : {kW, kR, kBias, kHidden, kCell, kPeepholes})
    rule.expect_same_types(kX, input);
  if (rule.has(kLengths)) rule.expect(kLengths, Integers);
  for (const size_t output : {0, 1, 2}) rule.set_shape(output, unknown_dims(output == 0 ? 4 : 3));
  const Dims& x = rule.shape(kX, 3);
  const Dim steps = x[layer.batch_first ? 1 : 0];
  const Dim batch = x[layer.batch_first ? 0 : 1];
  const Dim directions = layer.directions;
  const Dim hidden = rule.attributes.has("hidden_size")
                         ? rule.attributes.get<int64_t>("hidden_size")
                         : rule.shape(kR, 3)[2];
  const Dim width = hidden * layer.gates;
  const Dims state =
      layer.batch_first ? Dims{batch, directions, hidden} : Dims{directions, batch, hidden};
  expect_shape(rule, kW, {directions, width, x[2]});
  expect_shape(rule, kR, {directions, width, hidden});
  expect_shape(rule, kBias, {directions, width * 2});
  expect_shape(rule, kLengths, {batch});
  expect_shape(rule, kHidden, state);
  expect_shape(rule, kCell, state);
  expect_shape(rule, kPeepholes, {directions, hidden * 3});
  rule.set_shape(layer.batch_first ? Dims{batch, steps, directions, hidden}
                                   : Dims{steps, directions, batch, hidden});
  rule.set_shape(1, state);
  rule.set_shape(2, state);
}

template <class T>
T apply(const GateFunction& function, T x) {
  const T alpha = function.alpha;
  const T beta = function.beta;
  switch (function.kind) {
    case GateFunction::Sigmoid: return 1 / (1 + std::exp(-x));
    case GateFunction::Tanh: return std::tanh(x);
    case GateFunction::Relu: return std::max<T>(x, 0);
    case GateFunction::Softsign: return x / (1 + std::abs(x));
    case GateFunction::Softplus: return std::max<T>(x, 0) + std::log1p(std::exp(-std::abs(x)));
    case GateFunction::LeakyRelu: return x < 0 ? alpha * x : x;
    case GateFunction::ThresholdedRelu: return x < alpha ? 0 : x;
    case GateFunction::Elu: return x < 0 ? alpha * std::expm1(x) : x;
    case GateFunction::Affine: return alpha * x + beta;
    case GateFunction::ScaledTanh: return alpha * std::tanh(beta * x);
    default: return std::clamp<T>(alpha * x + beta, 0, 1);
  }
}

// One direction of a layer.
template <class T>
class Direction {
 public:
  Direction(const Call& call, const Recurrence& layer, int64_t direction)
      : call_(call),
        layer_(layer),
        direction_(direction),
        hidden_(call.in(kR).shape[2]),
        width_(hidden_ * layer.gates),
        direct_(layer.cell == Recurrence::Gru ? 2 * hidden_ : width_),
        input_weights_(transposed(kW, 0, width_)),
        state_weights_(transposed(kR, 0, direct_)),
        reset_weights_(transposed(kR, direct_, width_)),
        biases_(slice_or_zeros(kBias, direction, 2 * width_)),
        peepholes_(slice_or_zeros(kPeepholes, direction, 3 * hidden_)) {}

  // Runs one sequence of the batch. Its outputs are zeros beyond `length`.
  void run(int64_t item, int64_t length) const {
    const Shape& shape = call_.in(kX).shape;
    const bool batch_first = layer_.batch_first;
    const int64_t steps = shape[batch_first ? 1 : 0];
    const int64_t batch = shape[batch_first ? 0 : 1];
    const int64_t slot =
        batch_first ? item * layer_.directions + direction_ : direction_ * batch + item;
    const auto emit = [&](int64_t t, const std::vector<T>& values) {
      store(0,
            batch_first ? (item * steps + t) * layer_.directions + direction_
                        : t * layer_.directions * batch + slot,
            values);
    };
    std::vector<T> gates;
    gates.reserve(length * width_);
    cancellable_for(length, [&](int64_t) {
      gates.insert(gates.end(), biases_.begin(), biases_.begin() + width_);
    });
    const T* x = call_.in(kX).as<T>() + item * shape[2] * (batch_first ? steps : 1);
    const int64_t pitch = shape[2] * (batch_first ? 1 : batch);
    constexpr int64_t kSteps = 16;
    for (int64_t t = 0; t < length; t += kSteps) {
      check_cancelled();
      input_weights_.multiply_add({x + t * pitch, pitch, 1}, std::min(kSteps, length - t),
                                  &gates[t * width_], width_);
    }

    State state{slice_or_zeros(kHidden, slot, hidden_), slice_or_zeros(kCell, slot, hidden_)};
    cancellable_for(length, [&](int64_t i) {
      const int64_t t = layer_.runs_backwards(direction_) ? length - 1 - i : i;
      check_cancelled_before(hidden_ * width_);
      step(&gates[t * width_], state);
      emit(t, state.hidden);
    });
    const std::vector<T> zeros(hidden_);
    cancellable_for(steps - length, [&](int64_t i) { emit(length + i, zeros); });
    store(1, slot, length > 0 ? state.hidden : zeros);
    store(2, slot, length > 0 ? state.cell : zeros);
  }

 private:
  struct State {
    std::vector<T> hidden, cell;
  };

  // Some rows of this direction's weights, as columns.
  Panel<T> transposed(size_t input, int64_t begin, int64_t end) const {
    const int64_t depth = call_.in(input).shape[2];
    const T* weights = call_.in(input).as<T>() + (direction_ * width_ + begin) * depth;
    Panel<T> panel(depth, end - begin);
    for (int64_t column = 0; column < end - begin; ++column) {
      check_cancelled_before(depth);
      for (int64_t k = 0; k < depth; ++k) panel.row(k)[column] = *weights++;
    }
    return panel;
  }

  std::vector<T> slice_or_zeros(size_t input, int64_t index, int64_t size) const {
    if (!call_.has(input)) return std::vector<T>(size);
    const T* values = call_.in(input).as<T>() + index * size;
    return {values, values + size};
  }

  void store(size_t output, int64_t row, const std::vector<T>& values) const {
    if (output < call_.output_count())
      std::ranges::copy(values, call_.out(output).as<T>() + row * hidden_);
  }

  T activate(int function, T x) const {
    return apply(layer_.functions[direction_][function],
                 std::clamp<T>(x, -layer_.clip, layer_.clip));
  }

  // `gates` holds the input's share, and serves as scratch.
  void step(T* gates, State& state) const {
    for (int64_t i = 0; i < direct_; ++i) gates[i] += biases_[width_ + i];
    state_weights_.multiply_add({state.hidden.data(), 0, 1}, 1, gates, 0);
    if (layer_.cell == Recurrence::Lstm) return finish_lstm(gates, state);
    if (layer_.cell == Recurrence::Gru) return finish_gru(gates, state.hidden, state.cell);
    for (int64_t i = 0; i < hidden_; ++i) state.hidden[i] = activate(0, gates[i]);
  }

  void finish_gru(T* gates, std::vector<T>& hidden, std::vector<T>& recalled) const {
    T* reset = gates + hidden_;
    const T* fresh = gates + direct_;
    const bool late = layer_.linear_before_reset;
    for (int64_t i = 0; i < direct_; ++i) gates[i] = activate(0, gates[i]);
    for (int64_t i = 0; i < hidden_ && !late; ++i) reset[i] *= hidden[i];
    std::copy_n(&biases_[width_ + direct_], hidden_, recalled.begin());
    reset_weights_.multiply_add({late ? hidden.data() : reset, 0, 1}, 1, recalled.data(), 0);
    for (int64_t i = 0; i < hidden_; ++i) {
      const T candidate = activate(1, fresh[i] + (late ? reset[i] * recalled[i] : recalled[i]));
      hidden[i] = (1 - gates[i]) * candidate + gates[i] * hidden[i];
    }
  }

  void finish_lstm(const T* gates, State& state) const {
    enum Gate : uint8_t { kIn, kOut, kForget, kCandidate };
    for (int64_t i = 0; i < hidden_; ++i) {
      T& cell = state.cell[i];
      const auto gate = [&](Gate g) {
        return activate(0, gates[g * hidden_ + i] + peepholes_[g * hidden_ + i] * cell);
      };
      const T in = gate(kIn);
      const T forget = layer_.input_forget ? 1 - in : gate(kForget);
      cell = forget * cell + in * activate(1, gates[kCandidate * hidden_ + i]);
      state.hidden[i] = gate(kOut) * apply(layer_.functions[direction_][2], cell);
    }
  }

  const Call& call_;
  const Recurrence& layer_;
  int64_t direction_, hidden_, width_;
  int64_t direct_;  // the gates that see the state as it is; a GRU's last one sees it reset
  Panel<T> input_weights_, state_weights_, reset_weights_;
  std::vector<T> biases_, peepholes_;
};

void recurrent(Call& call) {
  const Recurrence layer(call.node);
  const Shape& shape = call.in(kX).shape;
  const int64_t steps = shape[layer.batch_first ? 1 : 0];
  const int64_t batch = shape[layer.batch_first ? 0 : 1];
  const Ints lengths =
      call.has(kLengths) ? sequence_lengths(call.in(kLengths), steps) : Ints(batch, steps);
  const int64_t work = checked_multiply(steps * batch, call.in(kW).count() + call.in(kR).count());
  dispatch_floats(call.in(kX).dtype, [&]<class T>() {
    std::vector<Direction<T>> directions;
    for (int64_t d = 0; d < layer.directions; ++d) directions.emplace_back(call, layer, d);
    parallel_for(layer.directions * batch, work, [&](int64_t task, int) {
      directions[task / batch].run(task % batch, lengths[task % batch]);
    });
  });
}

constexpr Op layer_of(std::string_view name, size_t inputs, size_t outputs) {
  return {.name = name,
          .inputs = {3, inputs},
          .outputs = {0, outputs},
          .types = Floats,
          .flags = Widens,
          .since = 7,
          .infer = infer_recurrent,
          .kernel = recurrent};
}

const Operators registered{layer_of("RNN", 6, 2), layer_of("GRU", 6, 2), layer_of("LSTM", 8, 3)};

}  // namespace
}  // namespace graphkiln
