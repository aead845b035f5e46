// Graph, Node and Value, for Python to read, build and rewrite.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/system/cores.h"
#include "base/system/thread_pool.h"
#include "graph/editing.h"
#include "onnx/upgrade.h"
#include "ops/core/builder.h"
#include "ops/core/op.h"
#include "optimizer/engine/options.h"
#include "optimizer/engine/pattern.h"
#include "optimizer/passes/decompose.h"
#include "optimizer/simplify.h"
#include "python/facts.h"
#include "python/gil.h"
#include "python/handles.h"

namespace graphkiln {
namespace {

using namespace nb::literals;
using NodeList = nb::typed<nb::list, NodeHandle>;
using ValueList = nb::typed<nb::list, ValueHandle>;

// Rules that undo each other are stopped after this many replacements of one model node.
constexpr size_t kMostRewritesPerNode = 100;

template <class Items>
nb::list wrap_all(const GraphHandle& owner, const Items& items) {
  nb::list handles;
  for (auto* item : items) handles.append(wrap(owner, item));
  return handles;
}

NodeList nodes_of(const GraphHandle& self) {
  Graph& graph = self.get();
  if (self.document->edited) restore_order(graph);
  nb::list handles;
  for (Node& node : graph.nodes) {
    if (!node.erased) handles.append(wrap(self, &node));
  }
  return handles;
}

nb::dict attributes_of(const NodeHandle& self) {
  nb::dict entries;
  for (const auto& [name, value] : self.get().attributes) {
    const Body* body = std::get_if<Body>(&value);
    entries[to_python(name)] = body != nullptr ? nb::cast(GraphHandle{self.owner.document, *body})
                                               : attribute_to_python(value);
  }
  return entries;
}

int attribute_type(const NodeHandle& self, nb::handle name) {
  constexpr std::array codes{2, 1, 3, 4, 7, 6, 8, 5};  // in the order of `Attribute`
  const Attribute* found = self.get().attributes.find(text_from_python(name));
  return found != nullptr ? codes.at(found->index()) : 0;
}

Signature& signature_of(const GraphHandle& self) {
  self.get();
  if (self.graph != self.document->root) misuse("a body's inputs and outputs are fixed");
  return self.document->signature;
}

nb::list declared(const std::vector<ValueInfo>& infos, const std::vector<Tensor>& defaults) {
  nb::list rows;
  for (const ValueInfo& info : infos) {
    nb::list axes;
    for (const auto& [size, label] : info.shape.value_or(std::vector<ValueInfo::Axis>()))
      axes.append(size >= 0       ? nb::cast(size)
                  : label.empty() ? nb::none()
                                  : nb::object(to_python(label)));
    const size_t index = rows.size();
    rows.append(nb::make_tuple(to_python(info.name), static_cast<int>(info.dtype),
                               static_cast<int>(info.item), static_cast<int>(info.key),
                               info.optional, info.shape ? nb::object(axes) : nb::none(),
                               read_only(index < defaults.size() ? defaults[index] : Tensor{})));
  }
  return rows;
}

ValueHandle handle(const GraphHandle& owner, Value* value) {
  return nb::cast<ValueHandle>(wrap(owner, value));
}

ValueHandle add_input(const GraphHandle& self, nb::handle name, nb::handle dtype,
                      nb::handle shape) {
  Signature& signature = signature_of(self);
  ValueInfo info{.name = text_from_python(name), .dtype = dtype_from_python(dtype)};
  Fact fact{.dtype = info.dtype};
  if (!shape.is_none()) {
    nb::list sizes;
    info.shape.emplace();
    for (const nb::handle size : shape) {
      const bool labelled = nb::isinstance<nb::str>(size);
      sizes.append(labelled ? nb::none() : nb::borrow(size));
      info.shape->push_back({.label = labelled ? text_from_python(size) : ""});
    }
    fact.shape = shape_from_python(sizes);
    if (sizes.size() > kMaxRank) misuse("an input has more than ", kMaxRank, " axes");
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      Dim& size = (*fact.shape)[axis];
      if (size.is_constant() && size.value() >= 0) {
        (*info.shape)[axis].size = size.value();
      } else {
        size = Dim::unknown();  // nothing would check that it equals another
      }
    }
  }
  if (std::ranges::count(signature.inputs, info.name, &ValueInfo::name) > 0)
    misuse("the graph already has an input ", quote(info.name));
  Graph& graph = self.edit();
  signature.inputs.push_back(info);
  signature.defaults.emplace_back();
  return handle(self, graph.inputs.emplace_back(graph.add_value(info.name, std::move(fact))));
}

void remove_input(const GraphHandle& self, const ValueHandle& input) {
  Signature& signature = signature_of(self);
  Graph& graph = self.settled();
  const auto found = std::ranges::find(graph.inputs, input.in(self));
  if (found == graph.inputs.end() || (*found)->uses() > 0)
    misuse(quote(input.get().name), " is not an unused input");
  const auto index = found - graph.inputs.begin();
  signature.inputs.erase(signature.inputs.begin() + index);
  signature.defaults.erase(signature.defaults.begin() + index);
  graph.inputs.erase(found);
}

void set_outputs(const GraphHandle& self, const nb::dict& outputs) {
  Signature& signature = signature_of(self);
  std::vector<ValueInfo> infos;
  Values values;
  for (const auto& [key, value] : outputs) {
    const std::string name = text_from_python(key);
    const Fact& fact = values.emplace_back(nb::cast<ValueHandle>(value).in(self))->fact;
    const auto earlier = std::ranges::find(signature.outputs, name, &ValueInfo::name);
    infos.push_back(earlier != signature.outputs.end() ? *earlier
                                                       : ValueInfo{name, fact.dtype, fact.item});
  }
  self.edit().set_outputs(std::move(values));
  signature.outputs = std::move(infos);
}

// The graph, if Python may add to it.
Graph& growing(const GraphHandle& self) {
  return self.document->matched_graph == self.graph.get() ? self.get() : self.edit();
}

// In a rule, a value from further on would close a cycle.
Value* usable(const GraphHandle& self, const ValueHandle& given) {
  Value* value = given.in(self);
  const Node* matched = self.document->matched;
  if (matched != nullptr && !is_ready_for(*self.graph, *value, *matched))
    misuse(quote(value->name), " is not computed before the node that the rule replaces");
  return value;
}

Values operands_of(const GraphHandle& self, const nb::args& inputs) {
  DType like = DType::Undefined;
  for (const nb::handle input : inputs) {
    if (nb::isinstance<ValueHandle>(input) && !is(like, Numbers))
      like = nb::cast<ValueHandle>(input).get().fact.dtype;
  }
  Values values;
  for (const nb::handle input : inputs) {
    if (input.is_none() || nb::isinstance<ValueHandle>(input)) {
      values.push_back(input.is_none() ? nullptr : usable(self, nb::cast<ValueHandle>(input)));
      continue;
    }
    const bool adapts = (PyLong_CheckExact(input.ptr()) != 0 && is(like, Numbers)) ||
                        (PyFloat_CheckExact(input.ptr()) != 0 && is(like, Floats));
    const nb::object array =
        nb::module_::import_("numpy").attr("asarray")(input, adapts ? to_python(like) : nb::none());
    values.push_back(growing(self).add_constant(constant_from_python(array)));
  }
  return values;
}

nb::object add(const GraphHandle& self, const std::string& type, const nb::args& inputs,
               std::optional<size_t> outputs, const std::string& name, const nb::kwargs& named) {
  Attributes attributes;
  for (const auto& [key, value] : named) {
    const bool is_body = nb::isinstance<GraphHandle>(value);
    attributes.set(text_from_python(key), is_body ? clone(nb::cast<GraphHandle>(value).settled())
                                                  : attribute_from_python(value));
  }
  Node* matched = self.document->matched;
  Values operands = operands_of(self, inputs);
  Graph& graph = growing(self);
  Node& node = graph.add_node(type, std::move(operands), outputs.value_or(1), std::move(attributes),
                              matched);
  const std::string shown = quote(type);
  node.origin = matched != nullptr && name.empty()
                    ? matched->origin
                    : cat(shown.substr(1, shown.size() - 2), " ", quote(name));
  const auto withdraw = [&] {
    graph.set_inputs(node, {});
    node.erased = true;
  };
  Values results;
  try {
    check_supported(type, INT64_MAX);
    node.op = find_op(type);
    require(node.bodies().empty() || node.op->enter != nullptr, "it takes no graph");
    results = elaborate(graph, node);
  } catch (const Error& error) {
    withdraw();
    raise(error.fault(), cat("cannot add ", shown, ": ", error.what()));
  }
  if (results != node.outputs) withdraw();
  return outputs ? wrap_all(self, results) : wrap(self, results[0]);
}

void check_alike(const Value& old_value, const Value& new_value) {
  const Fact& a = old_value.fact;
  const Fact& b = new_value.fact;
  if (a.dtype != b.dtype && a.dtype != DType::Undefined && b.dtype != DType::Undefined)
    misuse(quote(old_value.name), " has type ", a.dtype, ", but its replacement has ", b.dtype);
  const auto may_equal = [](const Dim& x, const Dim& y) { return !differ(x, y); };
  if (a.shape && b.shape && !std::ranges::equal(*a.shape, *b.shape, may_equal))
    misuse(quote(old_value.name), " has shape ", *a.shape, ", but its replacement has ", *b.shape);
}

void replace(const GraphHandle& self, const ValueHandle& old_handle,
             const ValueHandle& new_handle) {
  Graph& graph = self.edit();
  Value* old_value = old_handle.in(self);
  Value* new_value = new_handle.in(self);
  check_alike(*old_value, *new_value);
  // A node that is put after the old value goes on reading it.
  Node* reader = new_value->producer;
  const Values read = reader != nullptr ? reader->inputs : Values{};
  graph.replace_uses(old_value, new_value);
  if (reader != nullptr) graph.set_inputs(*reader, read);
}

// Sets a field of a document until the end of a scope.
template <class T>
class Scoped {
 public:
  Scoped(T& field, T value) : field_(field) { field = value; }
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { field_ = T{}; }

 private:
  T& field_;
};

struct OwnRule {
  std::string name;
  Pattern pattern;
  nb::callable replace;

  bool apply(const GraphHandle& owner, Node& node) const {
    Document& document = *owner.document;
    return pattern.match(node.output(), [&](const Match& match) {
      nb::dict values;
      for (const auto& [label, value] : match.names()) {
        if (!label.empty()) values[to_python(label)] = wrap(owner, value);
      }
      const Scoped place(document.matched_graph, owner.graph.get());
      const Scoped root(document.matched, &node);
      const nb::object result = replace(owner, **values);
      if (result.is_none()) return false;
      if (!nb::isinstance<ValueHandle>(result)) misuse("it must return a value or None");
      Value* value = usable(owner, nb::cast<ValueHandle>(result));
      check_alike(*node.output(), *value);
      Builder(*owner.graph, node).replace(value);
      return true;
    });
  }
};

using RuleRow = std::tuple<std::string, std::string, nb::callable>;

auto simplify_graph(const GraphHandle& self, const std::vector<std::string>& disabled,
                    const std::vector<RuleRow>& rows, int threads) {
  Graph& graph = self.settled();
  Document& document = *self.document;
  std::vector<OwnRule> rules;
  rules.reserve(rows.size());
  for (const auto& [name, text, replace] : rows) rules.push_back({name, Pattern(text), replace});
  OptimizerOptions options({disabled.begin(), disabled.end()});
  std::map<std::string, size_t> rewrites;
  options.own_rules = [&, most = kMostRewritesPerNode * (1 + graph.nodes.size())](Graph& part,
                                                                                  Node& node) {
    return std::ranges::any_of(rules, [&](const OwnRule& rule) {
      if (rule.pattern.root() != node.type || rule.name == node.rule) return false;
      try {
        if (rewrites[node.origin] > most) misuse("it and another rule keep undoing each other");
        const auto apply = [&] {
          const Locked locked;
          return rule.apply({self.document, part.shared_from_this()}, node);
        };
        return attempt(rule.name, part, node, apply) && ++rewrites[node.origin] > 0;
      } catch (const Error& error) {
        misuse("rule ", quote(rule.name), " at ", node.origin, ": ", error.what());
      }
    });
  };
  const ThreadTeam team(threads > 0 ? threads : available_cores());
  const Scoped busy(rules.empty() ? document.away : document.rewriting, true);
  std::optional<Interruptible> unlocked;
  if (rules.empty()) unlocked.emplace();
  simplify(graph);
  return options.applied;
}

template <class Handle, class Item>
void bind_identity(nb::class_<Handle>& type, Item* Handle::* item) {
  type.def(
          "__eq__", [item](const Handle& a, const Handle& b) { return a.*item == b.*item; },
          nb::is_operator())
      .def("__hash__",
           [item](const Handle& self) { return reinterpret_cast<intptr_t>(self.*item) >> 4; })
      .def_prop_ro("graph", [](const Handle& self) { return self.owner; });
}

void bind_value(nb::class_<ValueHandle>& type) {
  using Self = const ValueHandle&;
  bind_identity(type, &ValueHandle::value);
  type.def_prop_rw(
          "name", [](Self self) { return to_python(self.get().name); },
          [](Self self, const nb::str& name) { self.get().name = text_from_python(name); },
          "As in the model. It may be empty, and need not be unique.")
      .def_prop_ro("dtype", [](Self self) { return as_any(to_python(self.get().fact.dtype)); })
      .def_prop_ro(
          "shape", [](Self self) { return as_any(to_python(self.get().fact.shape)); },
          "A tuple of ints and Dims, or None if even the rank is unknown.")
      .def_prop_ro(
          "constant", [](Self self) { return as_any(read_only(self.get().constant())); },
          "A read-only array, or None.")
      .def_prop_ro("producer",
                   [](Self self) -> nb::typed<nb::object, std::optional<NodeHandle>> {
                     return wrap(self.owner, self.get().producer);
                   })
      .def_prop_ro(
          "users", [](Self self) -> NodeList { return wrap_all(self.owner, self.get().users); },
          "The nodes that read it, once per use.")
      .def_prop_ro("is_output", [](Self self) { return self.get().exposures > 0; })
      .def_prop_ro(
          "codes",
          [](Self self) {
            const Fact& fact = self.get().fact;
            return std::tuple(static_cast<int>(fact.dtype), static_cast<int>(fact.item),
                              fact.optional);
          },
          "Its type number, that of its items, and whether it may be absent.")
      .def("__repr__", [](Self self) {
        const Value& value = self.get();
        return to_python(cat("<Value ", quote(value.name), " ", value.fact.dtype,
                             value.fact.shape ? cat(" ", *value.fact.shape) : "", ">"));
      });
}

void bind_node(nb::class_<NodeHandle>& type) {
  using Self = const NodeHandle&;
  bind_identity(type, &NodeHandle::node);
  type.def_prop_ro("type", [](Self self) { return to_python(self.get().type); })
      .def_prop_ro(
          "origin", [](Self self) { return to_python(self.get().origin); },
          "The model's node that it came from, as messages and profiles name it.")
      .def_prop_ro(
          "rule", [](Self self) { return to_python(self.get().rule); },
          "The rule that made it. Empty if it is as imported.")
      .def_prop_ro(
          "inputs", [](Self self) -> ValueList { return wrap_all(self.owner, self.get().inputs); },
          "None stands for one that is left out. The last attributes['captures'] feed its bodies.")
      .def_prop_ro("outputs",
                   [](Self self) -> ValueList { return wrap_all(self.owner, self.get().outputs); })
      .def_prop_ro("attributes", attributes_of, "A copy, except for bodies, which are Graphs.")
      .def(
          "reserve",
          [](Self self) {
            self.owner.edit();
            self.get().attributes.set(kReserved, int64_t{1});
          },
          "Keeps rules from replacing or fusing it.")
      .def("attribute_type", attribute_type, "name"_a, "As onnx.AttributeProto numbers them.")
      .def(
          "set_input",
          [](Self self, size_t index, const ValueHandle& value) {
            if (index > self.get().inputs.size())
              misuse(self.get().origin, " has no input ", index);
            self.owner.edit().set_input(self.get(), index, value.in(self.owner));
          },
          "index"_a, "value"_a, "Facts further on follow at the graph's next `tidy`.")
      .def("__repr__", [](Self self) {
        return to_python(cat("<Node ", self.get().type, " from ", self.get().origin, ">"));
      });
}

void bind_graph(nb::class_<GraphHandle>& type) {
  using Self = const GraphHandle&;
  type.def("__init__",
           [](GraphHandle* self) {
             new (self) GraphHandle(GraphHandle::of({std::make_shared<Graph>()}));
           })
      .def_prop_ro("nodes", nodes_of, "A new list, in an order in which they can run.")
      .def_prop_ro("inputs",
                   [](Self self) -> ValueList { return wrap_all(self, self.get().inputs); })
      .def_prop_ro("outputs",
                   [](Self self) -> ValueList { return wrap_all(self, self.get().outputs()); })
      .def(
          "signature",
          [](Self self) {
            const Signature& signature = signature_of(self);
            nb::dict metadata;
            for (const auto& [key, value] : signature.metadata)
              metadata[to_python(key)] = to_python(value);
            return std::tuple(declared(signature.inputs, signature.defaults),
                              declared(signature.outputs, {}), metadata);
          },
          "Inputs, outputs and metadata. A row is name, type, item, key, optional, shape, default.")
      .def("add_input", add_input, "name"_a, "dtype"_a, "shape"_a.none(),
           "A free size is None or a label.")
      .def("remove_input", remove_input, "value"_a)
      .def("set_outputs", set_outputs, "outputs"_a, "Takes the values by name.")
      .def(
          "constant",
          [](Self self, nb::handle array, nb::handle name) {
            Tensor tensor = nb::isinstance<ValueHandle>(array)
                                ? nb::cast<ValueHandle>(array).get().constant()
                                : constant_from_python(array);
            if (!tensor) misuse("the value is not a constant");
            return handle(self,
                          growing(self).add_constant(std::move(tensor), text_from_python(name)));
          },
          "array"_a, "name"_a = "", "Copies an array, or shares a constant of any graph.")
      .def("add", add, "type"_a, "inputs"_a, "outputs"_a = nb::none(), "name"_a = "",
           "attributes"_a,
           nb::sig("def add(self, type: str, *inputs: object, outputs: int | None = None, "
                   "name: str = '', **attributes: object) -> typing.Any"),
           "Adds a node in the newest opset's terms. Returns its result, or a list of `outputs`.\n"
           "An input is a Value, None, an array, or a number, which takes its neighbours' type.")
      .def("replace", replace, "old"_a, "new"_a,
           "Gives `new` to all that use `old`, except the node that makes `new`.")
      .def(
          "tidy", [](Self self) { self.settled(); },
          "Removes unused nodes, and brings order, types and shapes up to date.")
      .def("copy",
           [](Self self) { return GraphHandle::of({clone(self.settled()), signature_of(self)}); })
      .def(
          "decompose", [](Self self) { return decompose(self.settled()); },
          "Spells out attention and cache nodes in standard operators. Returns whether it had any.")
      .def("simplify", simplify_graph, "disabled"_a = std::vector<std::string>(),
           "rules"_a = nb::list(), "threads"_a = 0,
           "A rule is a name, a pattern and a function. Returns how often each rule applied.");
}

}  // namespace

void bind_graphs(nb::module_& module) {
  bind_dims(module);
  nb::class_<GraphHandle> graph(module, "Graph", "Nodes and the values between them.");
  nb::class_<NodeHandle> node(module, "Node");
  nb::class_<ValueHandle> value(module, "Value", "An input, a constant or a node's result.");
  bind_value(value);
  bind_node(node);
  bind_graph(graph);
  module.def("rule_names", rule_names, "The built-in rules and passes.");
}

}  // namespace graphkiln
