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

// Emits a node in its own types or in wider ones, whichever the device can do.
void follow(const Lowering& lowering, Emitter& e);
// Whether a rehearsal shows that the device has all that the node takes.
bool can_lower(const Findings& findings, const Node& node);
// The operators of every route that the graph's nodes may take.
std::set<std::string> operators_for(const Findings& findings, const Graph& graph);

}  // namespace graphkiln::device
