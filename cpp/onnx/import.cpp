#include "onnx/import.h"

#include <algorithm>

#include "base/flat_map.h"
#include "base/system/cancellation.h"
#include "onnx/attribute_check.h"
#include "onnx/import_cost.h"
#include "onnx/old_control_flow.h"
#include "onnx/tensor_reader.h"
#include "onnx/upgrade.h"
#include "ops/core/any_rank.h"
#include "ops/core/inference.h"

namespace graphkiln {
namespace {

constexpr size_t kMostListed = 50;
constexpr int64_t kNewestOpset = 29, kNewestMlOpset = 5;
// Functions can make a small file stand for a graph of any size and depth.
constexpr size_t kDeepestNesting = 128, kSpareNodes = 500'000, kNodesPerNode = 8;
constexpr size_t kSpareBytes = 128 << 20, kBytesPerByte = 64;

// Whether a name from a .kiln file is fit for messages as it is. It may hold several quoted names.
bool can_be_origin(std::string_view name) {
  constexpr size_t longest = 2000, piece = 100;
  if (name.size() > longest) return false;
  for (size_t start = 0; start < name.size(); start += piece) {
    const std::string_view part = name.substr(start, piece + 1);  // `quote` cuts longer ones
    if (quote(part) != cat("\"", part, "\"")) return false;
  }
  return true;
}

// A fault of the whole model, which no enclosing body may put off until it runs.
struct Refusal {
  std::string message;
};

// The function whose nodes are being imported, or the model itself.
struct Caller {
  const Opsets& opsets;
  const FunctionProto* function = nullptr;
  const Caller* outer = nullptr;
  Arguments arguments;
  std::string origin;  // the model's own node that led here
};

// Where nodes go, and what their names mean. A null value is an operand that a caller left out.
struct Scope {
  Graph& graph;
  const Caller& caller;
  FlatMap<std::string_view, Value*> values;
};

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

Scope open_scope(Graph& graph, const Caller& caller, const GraphProto& proto) {
  Scope scope{graph, caller};
  for (const auto& [name, tensor] : proto.initializers) {
    scope.values[name] = graph.add_constant(tensor, std::string(name));
  }
  return scope;
}

Arguments arguments_of(const NodeProto& proto, const Caller& caller) {
  Arguments arguments;
  for (const AttributeProto& attribute : proto.attributes) {
    if (arguments.contains(attribute.name))
      fail("it has the attribute ", quote(attribute.name), " twice");
    if (attribute.reference.empty()) {
      arguments[attribute.name] = &attribute;
    } else if (caller.arguments.contains(attribute.reference)) {
      const AttributeProto* given = caller.arguments.at(attribute.reference);
      if (given->body) unsupported("a graph cannot be passed through a function");
      arguments[attribute.name] = given;
    }
  }
  return arguments;
}

int64_t version_of(std::string_view domain, const Caller* caller) {
  bool predates_opsets = true;
  for (; caller != nullptr; caller = caller->outer) {
    if (caller->opsets.contains(domain)) return caller->opsets.at(domain);
    predates_opsets = caller->opsets.empty();
  }
  // As in ONNX Runtime, a standard domain that the model does not import is the newest.
  if (domain.empty() && !predates_opsets) return kNewestOpset;
  return domain == "ai.onnx.ml" ? kNewestMlOpset : 1;
}

// The branch that an If takes, if its condition is a constant.
const GraphProto* taken_branch(const NodeProto& proto, const Arguments& arguments,
                               const Values& inputs) {
  if (proto.type != "If" || inputs.size() != 1 || inputs[0] == nullptr) return nullptr;
  const Tensor& condition = inputs[0]->constant();
  if (condition.dtype != DType::Bool || condition.count() != 1) return nullptr;
  const auto found = arguments.find(*condition.as<bool>() ? "then_branch" : "else_branch");
  return found != arguments.end() ? found->second->body.get() : nullptr;
}

// They shape what a Loop or Scan stacks if it makes no trip: see ops/control/no_trips.h.
void note_declared_shapes(Node& node, const Arguments& arguments) {
  if ((node.type != "Loop" && node.type != "Scan") || !node.attributes.has("body")) return;
  const GraphProto* body = arguments.at("body")->body.get();
  for (size_t i = 0; body != nullptr && i < body->outputs.size(); ++i) {
    const auto& axes = body->outputs[i].shape;
    if (!axes || axes->empty()) continue;
    Ints sizes;
    for (const ValueInfo::Axis& axis : *axes) sizes.push_back(axis.size);
    node.attributes.set(cat("declared_", i), std::move(sizes));
  }
}

// As in ONNX Runtime, a vector for a Gemm's A is one row, until opset 29 gives it a meaning.
void take_vector_as_row(Graph& graph, Node& node) {
  Value* a = node.type == "Gemm" ? node.input(0) : nullptr;
  if (a == nullptr || (a->fact.shape && a->fact.shape->size() != 1)) return;
  Builder b(graph, node);
  graph.set_input(node, 0, b.op("Expand", {a, b.ints({1, 1})}));
}

bool same_facts(const Fact& a, const Fact& b) {
  return a.dtype == b.dtype && a.shape == b.shape && a.item == b.item && a.optional == b.optional;
}

class Importer {
 public:
  Importer(ModelProto& model, TensorReader& tensors, const FunctionSource& standard_functions,
           Dialect dialect, size_t file_bytes)
      : model_(model),
        tensors_(tensors),
        standard_functions_(standard_functions),
        dialect_(dialect),
        most_bytes_(kSpareBytes + kBytesPerByte * file_bytes) {}

  Imported run() {
    GraphProto& proto = model_.graph;
    Imported result{std::make_shared<Graph>(),
                    {.outputs = proto.outputs, .metadata = model_.metadata}};
    Graph& graph = *result.graph;
    const Caller caller{model_.opsets};
    Scope scope = open_scope(graph, caller, proto);
    proto.initializers.clear();
    for (const ValueInfo& info : proto.inputs) {
      Value*& value = scope.values[info.name];
      result.signature.inputs.push_back(info);
      result.signature.defaults.push_back(value != nullptr ? value->constant() : Tensor{});
      value = graph.inputs.emplace_back(graph.add_value(info.name, declared_fact(info)));
    }
    require(!proto.outputs.empty(), "the graph has no outputs");
    fill(proto, scope);
    refuse_unsupported();
    return result;
  }

 private:
  // A node of the file, with its names resolved.
  struct Site {
    const NodeProto& proto;
    Scope& scope;
    Arguments arguments;
    Values inputs;
    std::string origin;
    int64_t version;
    bool orphaned = false;  // it depends on an unsupported node
  };

  // Adds a graph's nodes to the scope's graph, and returns the values of its outputs.
  Values add_nodes(const GraphProto& proto, Scope& scope) {
    if (depth_ == kDeepestNesting)
      throw Refusal{cat("functions and graphs are nested more than ", kDeepestNesting, " deep")};
    const auto leave = [](size_t* depth) { --*depth; };
    const std::unique_ptr<size_t, decltype(leave)> level(&++depth_);
    count(0, weight_of(proto));
    for (const NodeProto& node : proto.nodes) {
      check_cancelled();
      Values results = add_node(node, scope);
      results.resize(node.outputs.size(), &lost_);
      for (size_t i = 0; i < results.size(); ++i) {
        if (node.outputs[i].empty()) continue;
        scope.values[node.outputs[i]] = results[i];
        if (results[i] != nullptr && results[i]->name.empty()) results[i]->name = node.outputs[i];
      }
    }
    Values outputs;
    for (const ValueInfo& info : proto.outputs) {
      require(scope.values.contains(info.name), "nothing produces the output ", quote(info.name));
      outputs.push_back(scope.values[info.name]);
    }
    return outputs;
  }

  void fill(const GraphProto& proto, Scope& scope) {
    Values outputs = add_nodes(proto, scope);
    for (size_t i = 0; i < outputs.size(); ++i) {
      require(outputs[i] != nullptr, "nothing produces the output ", quote(proto.outputs[i].name));
      if (outputs[i] == &lost_) outputs[i] = scope.graph.add_value("");
    }
    scope.graph.set_outputs(std::move(outputs));
    scope.graph.sweep();
  }

  void count(size_t nodes, size_t bytes) {
    const auto check = [](size_t amount, size_t most, std::string_view unit) {
      if (amount > most)
        throw Refusal{cat("its functions and loops expand to more than ", most, " ", unit)};
    };
    check(nodes_ += nodes, kSpareNodes + kNodesPerNode * model_.node_count, "nodes");
    check(bytes_ += bytes, most_bytes_, "bytes");
  }

  // Returns no values if the node is unsupported, or depends on one that is.
  Values add_node(const NodeProto& proto, Scope& scope) {
    const Caller& caller = scope.caller;
    std::string origin =
        caller.origin.empty() ? describe(proto) : cat(describe(proto), " in ", caller.origin);
    if (dialect_ != Dialect::Standard && can_be_origin(proto.name)) origin = proto.name;
    try {
      Site site{proto, scope,  arguments_of(proto, caller),
                {},    origin, version_of(proto.domain, &caller)};
      count(1, weight_of(proto, site.arguments));
      const auto resolve = [&](std::string_view name) -> Value* {
        if (name.empty()) return nullptr;
        Value* const* found = scope.values.find(name);
        if (found == nullptr) fail("nothing produces its input ", quote(name));
        site.orphaned |= *found == &lost_;
        return *found;
      };
      for (const std::string_view name : proto.inputs) site.inputs.push_back(resolve(name));
      for (const std::string_view name : proto.captures) resolve(name);
      return import(site);
    } catch (const Error& error) {
      if (error.fault() != Fault::Unsupported)
        raise(error.fault(), cat(describe(proto), ": ", error.what()));
      problems_.push_back(cat(origin, ": ", error.what()));
      return {};
    }
  }

  Values import(Site& site) {
    const NodeProto& proto = site.proto;
    const Op* op = find_op(proto.type);
    if (op == nullptr || !proto.domain.empty()) {
      const auto local = model_.functions.find({proto.type, proto.overload});
      if (local != model_.functions.end()) return call(local->second, site);
    }
    screen_attributes(site);
    if (op == nullptr || site.version < op->since) {
      if (const auto message = ask_standard(site)) return call_standard(*message, site);
    }
    const bool ours = (dialect_ == Dialect::Lowered && proto.type.starts_with("graphkiln.")) ||
                      (dialect_ == Dialect::Simplified && proto.type == "graphkiln.Fail");
    if (op == nullptr || !ours) check_supported(proto.type, site.version);
    if (site.orphaned) return survey_bodies(site);
    if (const GraphProto* branch = taken_branch(proto, site.arguments, site.inputs)) {
      require(branch->inputs.empty(), "its branches cannot have inputs");
      return splice(*branch, open_scope(site.scope.graph, site.scope.caller, *branch), site);
    }
    if (proto.type == "Scan" && site.version < 9 && !proto.restated) {
      std::deque<std::string> names;
      return splice(restate_batched_scan(proto, names), {site.scope.graph, site.scope.caller},
                    site);
    }
    return add_operator(*op, site);
  }

  // The graphs that we made keep the attributes of older opsets, and a plan has some of its own.
  void screen_attributes(Site& site) const {
    try {
      if (dialect_ == Dialect::Standard && !site.proto.restated)
        check_attributes(site.proto.type, site.version, site.arguments);
    } catch (const Error& error) {
      throw Refusal{cat(site.origin, ": ", error.what())};
    }
    if (dialect_ != Dialect::Lowered) drop_strays(site.proto.type, site.arguments);
  }

  // Puts a graph's nodes in place of one node. They see what that node reads and captures.
  Values splice(const GraphProto& proto, Scope scope, const Site& site) {
    require(site.proto.outputs.size() <= proto.outputs.size(), "it has ", site.proto.outputs.size(),
            " outputs, but its graph gives ", proto.outputs.size());
    for (size_t i = 0; i < proto.inputs.size(); ++i)
      scope.values[proto.inputs[i].name] = i < site.inputs.size() ? site.inputs[i] : nullptr;
    for (const std::string_view name : site.proto.captures)
      scope.values.emplace(name, site.scope.values[name]);
    return add_nodes(proto, scope);
  }

  Values call(const FunctionProto& function, const Site& site) {
    const Caller& outer = site.scope.caller;
    for (const Caller* active = &outer; active != nullptr; active = active->outer) {
      if (active->function == &function)
        throw Refusal{cat("the function ", quote(function.type), " calls itself")};
    }
    require(site.inputs.size() <= function.graph.inputs.size(), "it has ", site.inputs.size(),
            " inputs, but its function takes ", function.graph.inputs.size());
    Caller caller{function.opsets, &function, &outer, site.arguments,
                  outer.origin.empty() ? site.origin : outer.origin};
    for (const AttributeProto& fallback : function.defaults) {
      count(0, kBytesPerOperand + fallback.name.size());
      caller.arguments.emplace(fallback.name, &fallback);
    }
    return splice(function.graph, {site.scope.graph, caller}, site);
  }

  std::optional<std::string> ask_standard(const Site& site) const {
    const NodeProto& proto = site.proto;
    const bool standard = proto.domain.empty() || proto.domain.starts_with("ai.onnx.");
    if (!standard || !standard_functions_) return std::nullopt;
    const size_t prefix = proto.domain.empty() ? 0 : proto.domain.size() + 1;
    FunctionQuery query{proto.domain, std::string_view(proto.type).substr(prefix), site.version};
    for (const auto& [name, attribute] : site.arguments)
      query.attributes.emplace_back(name, attribute->message);
    for (const Value* input : site.inputs)
      query.inputs.push_back(input != nullptr ? &input->fact : nullptr);
    for (const std::string_view name : proto.outputs) query.outputs.push_back(!name.empty());
    return standard_functions_(query);
  }

  Values call_standard(const std::string& message, const Site& site) {
    if (site.orphaned) return survey_bodies(site);
    if (message.empty()) unsupported("the standard defines no body for it with these operands");
    TensorReader copying = tensors_.without_owner();
    return call(parse_function(message, copying), site);
  }

  Values add_operator(const Op& op, Site& site) {
    const NodeProto& proto = site.proto;
    size_t outputs = proto.outputs.size();
    while (outputs > 1 && proto.outputs[outputs - 1].empty()) --outputs;
    Node& node = site.scope.graph.add_node(proto.type, site.inputs, outputs);
    node.origin = site.origin;
    node.op = &op;
    bool has_bodies = op.enter != nullptr;
    for (const auto& [name, attribute] : site.arguments) {
      has_bodies |= attribute->body != nullptr;
      if (!attribute->body) node.attributes.set(name, attribute->value);
    }
    if (has_bodies && !add_bodies(node, site)) return {};
    note_declared_shapes(node, site.arguments);
    Graph& graph = site.scope.graph;
    const size_t before = graph.nodes.size();
    if (site.version < 29) take_vector_as_row(graph, node);
    Values results = expand_for_any_rank(
        graph, node, [&](Graph& home, Node& old) { return upgrade(home, old, site.version); });
    if (!has_bodies) nodes_ += count_last(graph, graph.nodes.size() - before + 1) - 1;  // its parts
    for (size_t i = 0; i < outputs; ++i) {
      if (results[i] == nullptr && !proto.outputs[i].empty())
        unsupported("its output ", i, " is not supported");
    }
    return results;
  }

  // A body is first imported for the values with which it is first entered, and then again with
  // looser facts until they hold on every entry. Returns false if a body is unsupported.
  bool add_bodies(Node& node, const Site& site) {
    Values inputs = node.inputs;
    for (const std::string_view name : site.proto.captures) {
      Value* value = site.scope.values[name];
      if (value != nullptr && !value->constant()) inputs.push_back(value);
    }
    node.attributes.set("captures", std::ssize(inputs) - std::ssize(node.inputs));
    site.scope.graph.set_inputs(node, std::move(inputs));
    const size_t problems = problems_.size();
    for (std::vector<Fact> entry = facts_on_entry(node);;) {
      for (const auto& [name, attribute] : site.arguments) {
        if (!attribute->body) continue;
        const size_t count = attribute->body->inputs.size();
        require(count == entry.size(), "its ", quote(name), " has ", count,
                " inputs, but is given ", entry.size());
        node.attributes.set(name, import_body(*attribute->body, entry, site));
      }
      if (problems_.size() > problems) return false;
      std::vector<Fact> looser = facts_on_entry(node);
      if (std::ranges::equal(entry, looser, same_facts)) return true;
      entry = std::move(looser);
    }
  }

  Body import_body(const GraphProto& proto, const std::vector<Fact>& entry, const Site& site) {
    auto body = std::make_shared<Graph>();
    Scope scope = open_scope(*body, site.scope.caller, proto);
    for (size_t i = 0; i < entry.size(); ++i) {
      Value* input = body->inputs.emplace_back(body->add_value(proto.inputs[i].name, entry[i]));
      const bool counter = site.proto.type == "Loop" && i < 2;
      scope.values[proto.inputs[i].name] =
          counter ? as_declared(*body, input, proto.inputs[i]) : input;
    }
    for (const std::string_view name : site.proto.captures) {
      // Captured constants are shared outright, so that the body can fold and pack them.
      const Value* outer = site.scope.values[name];
      Value* value = outer != nullptr ? body->add_value(std::string(name), outer->fact) : nullptr;
      if (value != nullptr && !value->constant()) body->inputs.push_back(value);
      scope.values.emplace(name, value);
    }
    try {
      fill(proto, scope);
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

  // Looks for more unsupported nodes inside a node that cannot be imported.
  Values survey_bodies(const Site& site) {
    for (const auto& [name, attribute] : site.arguments) {
      if (!attribute->body) continue;
      Graph unused;
      Scope scope{unused, site.scope.caller};
      for (const ValueInfo& input : attribute->body->inputs) scope.values[input.name] = &lost_;
      for (const auto& weight : attribute->body->initializers) scope.values[weight.first] = &lost_;
      for (const std::string_view captured : site.proto.captures) scope.values[captured] = &lost_;
      add_nodes(*attribute->body, scope);
    }
    return {};
  }

  void refuse_unsupported() const {
    if (problems_.empty()) return;
    std::string message = cat(problems_.size(), " of ",
                              std::max(model_.node_count, problems_.size()), " nodes cannot run:");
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
  TensorReader& tensors_;
  const FunctionSource& standard_functions_;
  Dialect dialect_;
  Value lost_;  // stands for the results of unsupported nodes, and of those that depend on them
  size_t most_bytes_, bytes_ = 0, nodes_ = 0, depth_ = 0;
  std::vector<std::string> problems_;
};

}  // namespace

Imported import_onnx(std::string_view message, TensorReader& tensors,
                     const FunctionSource& standard_functions, Dialect dialect) {
  ModelProto model = parse_model(message, tensors);
  try {
    return Importer(model, tensors, standard_functions, dialect, message.size()).run();
  } catch (const Refusal& refusal) {
    fail(refusal.message);
  }
}

}  // namespace graphkiln
