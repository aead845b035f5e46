#include "python/handles.h"

#include <algorithm>

#include "graph/editing.h"
#include "ops/core/inference.h"

namespace graphkiln {
namespace {

// An error inside a body is left for the run that enters it.
void refresh(Graph& graph, bool is_body) {
  graph.sweep();
  restore_order(graph);
  for (Node& node : graph.nodes) {
    for (Graph* body : node.bodies()) {
      const auto captures = static_cast<size_t>(node.attributes.integer("captures", 0));
      require(captures <= std::min(node.inputs.size(), body->inputs.size()), node.origin,
              ": it lacks values that its body captures");
      for (size_t i = 1; i <= captures; ++i) {
        const Value* outer = node.inputs[node.inputs.size() - i];
        require(outer != nullptr, node.origin, ": it lacks a value that its body captures");
        Fact& inner = body->inputs[body->inputs.size() - i]->fact = outer->fact;
        inner.constant = {};
      }
      refresh(*body, true);
    }
    std::vector<Fact> facts(node.outputs.size());
    try {
      facts = Inference(node).run();
    } catch (const Error& error) {
      if (!is_body) throw blame(node, error);
    }
    for (size_t i = 0; i < facts.size(); ++i) node.outputs[i]->fact = std::move(facts[i]);
  }
}

template <class Handle, class Item>
nb::object handle_of(const GraphHandle& owner, Item* item) {
  if (item == nullptr) return nb::none();
  owner.get().pin();
  owner.document->exposed = true;
  return nb::cast(Handle{owner, item});
}

}  // namespace

GraphHandle GraphHandle::of(Imported imported) {
  return {std::make_shared<Document>(imported.graph, std::move(imported.signature)),
          imported.graph};
}

Graph& GraphHandle::get() const {
  if (document->away) misuse("this graph has been handed over to a model");
  return *graph;
}

Graph& GraphHandle::edit() const {
  Graph& edited = get();
  if (document->rewriting) misuse("a rule may only add nodes and constants, and return a value");
  document->edited = true;
  return edited;
}

Graph& GraphHandle::settled() const {
  const bool stale = document->edited;
  Graph& result = edit();
  if (stale) refresh(*document->root, false);
  document->edited = false;
  return result;
}

Imported GraphHandle::take() const {
  if (graph != document->root) misuse("a body cannot run on its own");
  Graph& whole = settled();
  if (whole.outputs().empty()) misuse("the graph has no outputs");
  document->away = true;
  Imported taken{document->exposed ? clone(whole) : graph, std::move(document->signature)};
  if (document->exposed) {
    // Forgotten handles must not keep the weights alive.
    whole.set_outputs({});
    whole.sweep();
  }
  return taken;
}

Node& NodeHandle::get() const {
  owner.get();
  if (node->erased) misuse("this node has been removed from its graph");
  return *node;
}

Value& ValueHandle::get() const {
  const Graph& graph = owner.get();
  const bool alive = value->producer != nullptr ? !value->producer->erased
                                                : value->uses() > 0 || value->constant() ||
                                                      std::ranges::count(graph.inputs, value) > 0;
  if (!alive) misuse("this value has been removed from its graph");
  return *value;
}

Value* ValueHandle::in(const GraphHandle& graph) const {
  if (owner.graph != graph.graph) misuse(quote(get().name), " belongs to another graph");
  return &get();
}

nb::object wrap(const GraphHandle& owner, Node* node) { return handle_of<NodeHandle>(owner, node); }

nb::object wrap(const GraphHandle& owner, Value* value) {
  return handle_of<ValueHandle>(owner, value);
}

}  // namespace graphkiln
