#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/attributes.h"

// The messages of an ONNX file, as far as we use them. Names point into the file.
namespace graphkiln {

class TensorReader;
struct GraphProto;

// A graph's input or output as the model declares it.
struct ValueInfo {
  struct Axis {
    int64_t size = -1;  // negative if not fixed
    std::string label;
  };

  std::string name;
  DType dtype = DType::Undefined;
  DType item = DType::Undefined;  // of a container's tensors; Map for a sequence of maps
  DType key = DType::Undefined;   // of a map
  bool optional = false;
  std::optional<std::vector<Axis>> shape;
};

struct AttributeProto {
  std::string_view name;
  std::string_view reference;  // in a function: the caller's attribute that stands here
  std::string_view message;    // as it is in the file
  Attribute value;             // a type is held as the integers dtype, item
  std::shared_ptr<GraphProto> body;
};

struct NodeProto {
  std::string type;  // with its domain, as in `Node`
  std::string_view domain, name, overload;
  std::vector<std::string_view> inputs, outputs;
  std::vector<AttributeProto> attributes;
  std::vector<std::string_view> captures;  // outer names that the bodies read
  bool restated = false;                   // made by us, in the newest opset's terms
};

struct GraphProto {
  std::vector<NodeProto> nodes;  // in an order in which they can run
  std::vector<std::pair<std::string_view, Tensor>> initializers;
  std::vector<ValueInfo> inputs, outputs;
  std::vector<std::string_view> free_names;  // read here but defined outside
};

using Opsets = std::map<std::string_view, int64_t>;

struct FunctionProto {
  std::string type;  // of the nodes that call it
  std::string_view overload;
  Opsets opsets;
  std::vector<AttributeProto> defaults;
  GraphProto graph;
};

struct ModelProto {
  int64_t ir_version = 0;
  size_t node_count = 0;  // with those of bodies and functions
  Opsets opsets;
  std::map<std::pair<std::string, std::string_view>, FunctionProto> functions;  // by type, overload
  std::map<std::string, std::string> metadata;
  GraphProto graph;
};

ModelProto parse_model(std::string_view message, TensorReader& tensors);
FunctionProto parse_function(std::string_view message, TensorReader& tensors);

// `Add "name"`, or by its first output if it has no name.
std::string describe(const NodeProto& node);

}  // namespace graphkiln
