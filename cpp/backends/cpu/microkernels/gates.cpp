#include "backends/cpu/microkernels/gates.h"

#include "backends/cpu/microkernels/functions.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

// Calls `body(gate, index, lanes)`, where `gate(n)` is the sum that feeds the n-th gate.
template <class Body>
GRAPHKILN_INLINE void for_units(const float* given, const float* recalled, int64_t size,
                                Body body) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const int64_t lanes = least(kLanes, size - i);
    const auto gate = [&](int n) {
      return load(given + n * size + i, lanes) + load(recalled + n * size + i, lanes);
    };
    body(gate, i, lanes);
  }
}

[[gnu::flatten]] void rnn(const float* given, const float* recalled, float* hidden, int64_t size) {
  for_units(given, recalled, size,
            [&](auto gate, int64_t i, int64_t lanes) { store(hidden + i, tanh(gate(0)), lanes); });
}

[[gnu::flatten]] void lstm(const float* given, const float* recalled, float* hidden, float* cell,
                           int64_t size) {
  for_units(given, recalled, size, [&](auto gate, int64_t i, int64_t lanes) {
    const Vec kept = sigmoid(gate(2)) * load(cell + i, lanes) + sigmoid(gate(0)) * tanh(gate(3));
    store(cell + i, kept, lanes);
    store(hidden + i, sigmoid(gate(1)) * tanh(kept), lanes);
  });
}

[[gnu::flatten]] void gru_reset(const float* given, const float* recalled, const float* operand,
                                float* out, int64_t size) {
  for_units(given, recalled, size, [&](auto gate, int64_t i, int64_t lanes) {
    store(out + i, sigmoid(gate(1)) * load(operand + i, lanes), lanes);
  });
}

[[gnu::flatten]] void gru_update(const float* given, const float* recalled, float* hidden,
                                 int64_t size) {
  for_units(given, recalled, size, [&](auto gate, int64_t i, int64_t lanes) {
    const Vec update = sigmoid(gate(0));
    store(hidden + i, (1 - update) * tanh(gate(2)) + update * load(hidden + i, lanes), lanes);
  });
}

}  // namespace

template <>
GateRoutines built_for<GateRoutines, kIsa>() {
  return {rnn, lstm, gru_reset, gru_update};
}

}  // namespace graphkiln::cpu
