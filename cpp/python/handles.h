#pragma once

#include "onnx/import.h"
#include "python/arrays.h"

// What Python holds of a graph. A handle keeps its graph alive, and each use checks that what it
// stands for is still part of that graph.
namespace graphkiln {

// What a graph, its bodies and all their handles share.
struct Document {
  Body root;
  Signature signature;
  bool exposed = false;    // Python has been given nodes or values
  bool edited = false;     // order and facts may be out of date
  bool away = false;       // it is being optimized without the GIL, or has become a model
  bool rewriting = false;  // rules are running
  Graph* matched_graph = nullptr;
  Node* matched = nullptr;  // the node that a Python rule is asked to replace
};

struct GraphHandle {
  std::shared_ptr<Document> document;
  Body graph;

  static GraphHandle of(Imported imported);
  Graph& get() const;
  // The same, if Python may change more than a rule may.
  Graph& edit() const;
  // The same, with unused nodes gone, and order and facts up to date.
  Graph& settled() const;
  // Hands the graph over, and leaves every handle dead.
  Imported take() const;
};

struct NodeHandle {
  GraphHandle owner;
  Node* node;
  Node& get() const;
};

struct ValueHandle {
  GraphHandle owner;
  Value* value;
  Value& get() const;
  // The same, checked to belong to `graph`.
  Value* in(const GraphHandle& graph) const;
};

// None for null.
nb::object wrap(const GraphHandle& owner, Node* node);
nb::object wrap(const GraphHandle& owner, Value* value);

[[noreturn]] void misuse(const auto&... parts) { raise(Fault::Input, cat(parts...)); }

void bind_graphs(nb::module_& module);

}  // namespace graphkiln
