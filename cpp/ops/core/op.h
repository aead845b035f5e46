#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "base/tensor/dtype.h"
#include "base/tensor/shape.h"

namespace graphkiln {

class Builder;
class Call;
class Inference;
struct Fact;

struct Arity {
  size_t least = 1, most = least;
};
constexpr size_t kMany = SIZE_MAX;

enum OpFlags : uint8_t {
  // The kernel sees operands in their `widened` types, and its results are narrowed afterwards.
  Widens = 1,
  // Equal inputs may give different results, so it is never folded or merged.
  Random = 2,
  // The kernel takes its operands with their axes in any one order, as an element-wise one does. It
  // gets the order in which they lie in memory, so that nothing is transposed for it.
  KeepsLayout = 4,
};

// Everything about one operator, in the meaning of the newest opset. It either has a shape rule
// with a kernel or a view, or it expands into other operators.
struct Op {
  std::string_view name;  // prefixed by its domain outside the default one
  Arity inputs;           // those below `least` must be present
  Arity outputs;
  int types = Tensors;  // what the first input may hold; a container in any input needs Containers
  int flags = 0;
  int since = 1;  // the oldest opset that has this meaning, after onnx/upgrade.cpp

  // Sets the outputs' facts, and checks all that the kernel relies on. Each output starts with the
  // first input's type and an unknown shape.
  void (*infer)(Inference&) = nullptr;
  // The portable kernel. It is not called if every output is known to be empty.
  void (*kernel)(Call&) = nullptr;
  // For operators that only rearrange their first input: turns that input's layout into an
  // output's. Returns false if this needs a dense input.
  bool (*view)(Inference&, size_t output, Layout&) = nullptr;
  // Replaces the node by others at import. With a kernel too, it may decline by replacing nothing.
  void (*expand)(Builder&) = nullptr;
  // For operators of our own that stay whole for a backend's sake, in place of a portable kernel:
  // replaces the node by standard ones, for those who do not take it whole.
  void (*decompose)(Builder&) = nullptr;
  // For operators with bodies: the facts about a body's inputs that hold on every entry.
  std::vector<Fact> (*enter)(Inference&) = nullptr;
};

// A static `Operators` in each family's file registers its entries.
struct Operators {
  Operators(std::initializer_list<Op> ops);
};

const Op* find_op(std::string_view name);
std::vector<const Op*> all_ops();

}  // namespace graphkiln
