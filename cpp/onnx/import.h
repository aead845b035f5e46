#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/system/memory.h"
#include "graph/graph.h"
#include "onnx/proto.h"

namespace graphkiln {

// What a model offers its callers.
struct Signature {
  std::vector<ValueInfo> inputs, outputs;
  std::vector<Tensor> defaults;  // per input: the initializer that it overrides, if any
  std::map<std::string, std::string> metadata;
};

struct Imported {
  std::shared_ptr<Graph> graph;
  Signature signature;
};

// A node of an operator that has no entry here, but that the standard may define by others.
struct FunctionQuery {
  std::string_view domain, name;
  int64_t version;
  std::vector<std::pair<std::string_view, std::string_view>> attributes;  // name, serialized form
  std::vector<const Fact*> inputs;                                        // null if left out
  std::vector<bool> outputs;                                              // false if left out
};

// Gives a serialized FunctionProto, which is empty if it cannot be built for these operands, or
// nothing if the operator has no such definition.
using FunctionSource = std::function<std::optional<std::string>(const FunctionQuery&)>;

// The graphs in a .kiln file may hold our own operators, and name their nodes by origin.
enum class Dialect : uint8_t { Standard, Simplified, Lowered };

// Reads a model into a graph in the newest opset's terms, with facts inferred and composites
// and functions expanded.
Imported import_onnx(std::string_view message, TensorReader& tensors,
                     const FunctionSource& standard_functions, Dialect dialect = Dialect::Standard);

}  // namespace graphkiln
