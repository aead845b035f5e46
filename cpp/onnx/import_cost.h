#pragma once

#include "graph/graph.h"
#include "onnx/attribute_check.h"

// What importing costs. Functions and composites can make a small file stand for a vast graph.
namespace graphkiln {

constexpr size_t kBytesPerOperand = 64;

// Roughly the memory that one more copy of a node takes. A Constant's copies share its tensor.
size_t weight_of(const NodeProto& proto, const Arguments& arguments);
// Likewise for a graph or a function, without its nodes.
size_t weight_of(const GraphProto& proto);

// The last `count` nodes of a graph, with all those in their bodies.
size_t count_last(const Graph& graph, size_t count);

}  // namespace graphkiln
