#pragma once

#include "onnx/proto.h"

// Holds a node to the attributes that its operator has, so that none is silently ignored.
namespace graphkiln {

// A node's attributes by name, once references to its caller's are resolved.
using Arguments = std::map<std::string_view, const AttributeProto*>;

// Refuses an attribute that the operator lacks in this opset, unless ONNX Runtime tolerates it.
void check_attributes(std::string_view type, int64_t version, const Arguments& arguments);

// Removes the attributes that the operator has in no opset.
void drop_strays(std::string_view type, Arguments& arguments);

}  // namespace graphkiln
