#pragma once

#include <initializer_list>
#include <string_view>

#include "optimizer/rule.h"
#include "runtime/binder.h"

namespace graphkiln::cpu {

// A tuned kernel for one node type. `bind` emits its steps, or returns false, having emitted none,
// to leave these operands to the portable kernel. A static `Kernels` registers some.
struct Kernel {
  std::string_view type;
  bool (*bind)(Binder&);
  int priority = 0;  // the highest for a type is asked first; no two may be equal
};
struct Kernels {
  Kernels(std::initializer_list<Kernel> kernels);
};

// Lowering rules run in two passes, so that those which span several nodes see them all intact.
enum class Pass : uint8_t { Regions, Nodes };
struct Lowerings {
  Lowerings(Pass pass, std::initializer_list<Rule> rules);
};

inline bool is_float(const Value* value) { return value->fact.dtype == DType::Float32; }

// The axis order of images: batch, the spatial axes, channels.
Ints channels_last(size_t rank);

}  // namespace graphkiln::cpu
