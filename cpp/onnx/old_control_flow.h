#pragma once

#include <deque>

#include "graph/graph.h"
#include "onnx/proto.h"

namespace graphkiln {

// Opset 8's Scan has a batch axis on every operand. Returns a graph with the same inputs and
// outputs, in which one Scan over the batch runs another. `names` keeps the graph's names alive.
GraphProto restate_batched_scan(const NodeProto& scan, std::deque<std::string>& names);

// A Loop's counter or condition, which is a scalar, as a vector if the body declares it so.
Value* as_declared(Graph& body, Value* scalar, const ValueInfo& declared);

}  // namespace graphkiln
