#pragma once

#include "ops/core/builder.h"

// For operators whose attributes are costly to interpret, such as trees, tables and patterns. `T`
// is built from the attributes, and checks them.
namespace graphkiln {

// An `expand` that replaces nothing, and builds the node's `T` once.
template <class T>
void prepare(Builder& b) {
  b.node.prepared = std::make_shared<const T>(b.attributes);
}

// The node's `T`. A node that is folded before it is expanded has none yet.
template <class T>
std::shared_ptr<const T> prepared(const Node& node) {
  if (!node.prepared) return std::make_shared<const T>(node.attributes);
  return std::static_pointer_cast<const T>(node.prepared);
}

}  // namespace graphkiln
