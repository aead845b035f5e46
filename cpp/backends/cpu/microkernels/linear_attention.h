#pragma once

#include "backends/cpu/microkernels/isa.h"

namespace graphkiln::cpu {

// The columns of a linear attention's state do not depend on each other. A strip is `columns` of
// them, in rows that are padded to the routines' `width`.
struct StateStrip {
  float* state;
  int64_t rows, columns;
  float* factors;  // room for one for each row
};

struct LinearAttentionRoutines {
  int64_t width;
  // Takes in one token. There are no `decays`, one, or one for each row; `beta` may be null.
  void (*update)(const StateStrip&, const float* key, const float* value, const float* decay,
                 int64_t decays, const float* beta);
  void (*read)(const StateStrip&, const float* query, float scale, float* to);
};

}  // namespace graphkiln::cpu
