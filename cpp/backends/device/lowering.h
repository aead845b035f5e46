#pragma once

#include "backends/device/arrays.h"

namespace graphkiln::device {

// How one ONNX operator is spelt out in a device's operators. It may rely on the operator's shape
// rule having passed. Which operators it calls must not depend on sizes, so that a rehearsal at
// load speaks for every run. It refuses what it cannot do by `unsupported`.
struct Lowering {
  std::string_view name;
  void (*emit)(Emitter&);
  bool precise = false;  // it has several steps, so short floats are widened for it if possible
  int setting = -1;      // an input that it needs the contents of, and that the shape rule does not
};

// A static `Lowerings` in each family's file registers its entries.
struct Lowerings {
  Lowerings(std::initializer_list<Lowering> lowerings);
};

const Lowering* find_lowering(std::string_view name);

}  // namespace graphkiln::device
