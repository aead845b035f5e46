#pragma once

#include "onnx/proto.h"

namespace graphkiln {

// Sorts nodes so that each follows what it reads, keeping the file's order where it can, and finds
// the graph's free names. Refuses cycles and names defined twice.
void order_nodes(GraphProto& graph);

}  // namespace graphkiln
