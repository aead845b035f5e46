#pragma once

#include "backends/cpu/microkernels/isa.h"

namespace graphkiln::cpu {

// One time step of one sequence, with the usual activations. `given` is the input's share of the
// gates and `recalled` the state's, each gate taking `size` elements.
struct GateRoutines {
  void (*rnn)(const float* given, const float* recalled, float* hidden, int64_t size);
  void (*lstm)(const float* given, const float* recalled, float* hidden, float* cell, int64_t size);
  // Writes the reset gate times `operand`.
  void (*gru_reset)(const float* given, const float* recalled, const float* operand, float* out,
                    int64_t size);
  void (*gru_update)(const float* given, const float* recalled, float* hidden, int64_t size);
};

}  // namespace graphkiln::cpu
