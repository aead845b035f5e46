#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/memory.h"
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

// Reads a model into a graph in the newest opset's terms, with facts inferred and composites
// expanded. `folder` is where its external data lies.
Imported import_onnx(const Bytes& file, std::optional<std::string> folder);

}  // namespace graphkiln
