#include "onnx/import.h"

#include <algorithm>
#include <unordered_map>

#include "onnx/tensor_reader.h"
#include "onnx/upgrade.h"
#include "ops/builder.h"
#include "ops/inference.h"

namespace graphkiln {
namespace {

constexpr size_t kMostListed = 50;

// A null value comes from an unsupported node.
using Scope = std::unordered_map<std::string_view, Value*>;

// Each free dimension is its own unknown: equal labels are no proof of equal sizes.
Fact declared_fact(const ValueInfo& info) {
  Fact fact{.dtype = info.dtype, .item = info.item, .optional = info.optional};
  if (info.optional) return fact;
  if (is(info.dtype, Containers)) {
    fact.shape = Dims{};
  } else if (info.shape && info.dtype != DType::Undefined) {
    fact.shape.emplace();
    for (const auto& axis : *info.shape)
      fact.shape->push_back(axis.size < 0 ? Dim::unknown() : axis.size);
  }
  return fact;
}

class Importer {
 public:
  explicit Importer(ModelProto& model) : model_(model) {}

  Imported run() {
    GraphProto& proto = model_.graph;
    Imported result{std::make_shared<Graph>(),
                    {.outputs = proto.outputs, .metadata = model_.metadata}};
    Graph& graph = *result.graph;
    Scope scope = initializers(graph, proto);
    proto.initializers.clear();
    for (const ValueInfo& info : proto.inputs) {
      Value*& value = scope[info.name];
      if (value != nullptr && model_.ir_version < 4) continue;
      result.signature.inputs.push_back(info);
      result.signature.defaults.push_back(value != nullptr ? value->constant() : Tensor{});
      value = graph.inputs.emplace_back(graph.add_value(info.name, declared_fact(info)));
    }
    require(!proto.outputs.empty(), "the graph has no outputs");
    fill(graph, proto, scope);
    refuse_unsupported();
    return result;
  }

 private:
  static Scope initializers(Graph& graph, const GraphProto& proto) {
    Scope scope;
    for (const auto& [name, tensor] : proto.initializers) {
      scope[name] = graph.add_constant(tensor, std::string(name));
    }
    return scope;
  }

  void fill(Graph& graph, const GraphProto& proto, Scope& scope) {
    for (const NodeProto& node : proto.nodes) {
      Values results = add_node(graph, node, scope);
      results.resize(node.outputs.size());
      for (size_t i = 0; i < results.size(); ++i) {
        if (node.outputs[i].empty()) continue;
        scope[node.outputs[i]] = results[i];
        if (results[i] != nullptr && results[i]->name.empty()) results[i]->name = node.outputs[i];
      }
    }
    Values outputs;
    for (const ValueInfo& info : proto.outputs) {
      require(scope.contains(info.name), "nothing produces the output ", quote(info.name));
      outputs.push_back(scope[info.name] != nullptr ? scope[info.name]
                                                    : graph.add_value(info.name));
    }
    graph.set_outputs(std::move(outputs));
    graph.sweep();
  }

  // Returns no values if the node is unsupported, or depends on one that is.
  Values add_node(Graph& graph, const NodeProto& proto, const Scope& scope) {
    ++nodes_;
    try {
      bool orphaned = false;
      const auto resolve = [&](std::string_view name) -> Value* {
        if (name.empty()) return nullptr;
        const auto found = scope.find(name);
        if (found == scope.end()) fail("nothing produces its input ", quote(name));
        orphaned |= found->second == nullptr;
        return found->second;
      };
      Values inputs;
      for (const std::string_view name : proto.inputs) inputs.push_back(resolve(name));
      for (const std::string_view name : proto.captures) resolve(name);
      const auto opset = model_.opsets.find(proto.domain);
      const int64_t version = opset != model_.opsets.end() ? opset->second : 1;
      check_supported(proto.type, version);
      if (orphaned) return {};

      size_t outputs = proto.outputs.size();
      while (outputs > 1 && proto.outputs[outputs - 1].empty()) --outputs;
      Node& node = graph.add_node(proto.type, std::move(inputs), outputs, proto.attributes);
      node.origin = describe(proto);
      node.op = find_op(node.type);
      if (!proto.bodies.empty()) add_bodies(graph, node, proto, scope);
      Values results = upgrade(graph, node, version);
      for (size_t i = 0; i < outputs; ++i) {
        if (results[i] == nullptr && !proto.outputs[i].empty())
          unsupported("its output ", i, " is not supported");
      }
      return results;
    } catch (const Error& error) {
      const std::string message = cat(describe(proto), ": ", error.what());
      if (error.fault() != Fault::Unsupported) raise(error.fault(), message);
      problems_.push_back(message);
      return {};
    }
  }

  void add_bodies(Graph& graph, Node& node, const NodeProto& proto, const Scope& outer) {
    Values inputs = node.inputs;
    for (const std::string_view name : proto.captures) {
      if (!outer.at(name)->constant()) inputs.push_back(outer.at(name));
    }
    node.attributes.set("captures", std::ssize(inputs) - std::ssize(node.inputs));
    graph.set_inputs(node, std::move(inputs));
    const std::vector<Fact> entry = facts_on_entry(node);
    for (const auto& [name, body] : proto.bodies) {
      require(body->inputs.size() == entry.size(), "its ", quote(name), " has ",
              body->inputs.size(), " inputs, but is given ", entry.size());
      node.attributes.set(name, import_body(*body, entry, proto.captures, outer));
    }
  }

  Body import_body(const GraphProto& proto, const std::vector<Fact>& entry,
                   const std::vector<std::string_view>& captures, const Scope& outer) {
    auto body = std::make_shared<Graph>();
    Scope scope = initializers(*body, proto);
    for (size_t i = 0; i < entry.size(); ++i) {
      Value* input = body->add_value(proto.inputs[i].name, entry[i]);
      input->fact.constant = {};
      scope[proto.inputs[i].name] = body->inputs.emplace_back(input);
    }
    for (const std::string_view name : captures) {
      // Captured constants are shared outright, so that the body can fold and pack them.
      Value* value = body->add_value(std::string(name), outer.at(name)->fact);
      if (!value->constant()) body->inputs.push_back(value);
      scope.emplace(name, value);
    }
    try {
      fill(*body, proto, scope);
    } catch (const Error& error) {
      // Exporters emit branches that are wrong for the shapes with which they never run.
      if (error.fault() != Fault::Model) throw;
      Node& node = body->add_node("graphkiln.Fail", {}, proto.outputs.size(),
                                  {{"message", std::string(error.what())}});
      node.op = find_op(node.type);
      node.origin = "its body";
      body->set_outputs(node.outputs);
      body->sweep();
    }
    return body;
  }

  void refuse_unsupported() const {
    if (problems_.empty()) return;
    std::string message = cat(problems_.size(), " of ", nodes_, " nodes cannot run:");
    for (size_t i = 0; i < std::min(problems_.size(), kMostListed); ++i)
      message += "\n  " + problems_[i];
    // Past the limit, each further kind of problem still gets a line.
    std::map<std::string, size_t> rest;
    for (size_t i = kMostListed; i < problems_.size(); ++i)
      ++rest[problems_[i].substr(0, problems_[i].find(" \""))];
    for (const auto& [type, count] : rest) message += cat("\n  and ", count, " more ", type);
    unsupported(message);
  }

  ModelProto& model_;
  size_t nodes_ = 0;
  std::vector<std::string> problems_;
};

}  // namespace

Imported import_onnx(const Bytes& file, std::optional<std::string> folder) {
  TensorReader tensors(file.owner, std::move(folder));
  ModelProto model = parse_model(file.view, tensors);
  return Importer(model).run();
}

}  // namespace graphkiln
