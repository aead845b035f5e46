#include "python/operators.h"

#include <nanobind/stl/string_view.h>

#include "ops/core/op.h"
#include "python/arrays.h"
#include "python/gil.h"

namespace graphkiln {
namespace {

nb::object describe(const Fact* fact) {
  if (fact == nullptr) return nb::none();
  nb::object shape = nb::none();
  if (fact->shape) {
    nb::list sizes;
    for (const Dim& dim : *fact->shape)
      sizes.append(dim.is_constant() ? nb::cast(dim.value()) : nb::none());
    shape = sizes;
  }
  return nb::make_tuple(static_cast<int>(fact->dtype), static_cast<int>(fact->item), shape);
}

}  // namespace

std::optional<std::string> standard_function(const FunctionQuery& query) {
  const Locked locked;
  nb::dict attributes;
  for (const auto& [name, message] : query.attributes)
    attributes[to_python(name)] = nb::bytes(message.data(), message.size());
  nb::list inputs;
  for (const Fact* fact : query.inputs) inputs.append(describe(fact));
  nb::list outputs;
  for (const bool present : query.outputs) outputs.append(present);
  const nb::object body = nb::module_::import_("graphkiln._base.imports")
                              .attr("module")("graphkiln._engine.functions")
                              .attr("standard_body")(to_python(query.domain), to_python(query.name),
                                                     query.version, attributes, inputs, outputs);
  if (body.is_none()) return std::nullopt;
  const auto bytes = nb::cast<nb::bytes>(body);
  return std::string(bytes.c_str(), bytes.size());
}

nb::list describe_operators() {
  nb::list entries;
  for (const Op* op : all_ops()) {
    const char* form = op->kernel != nullptr                               ? "kernel"
                       : op->expand != nullptr || op->decompose != nullptr ? "composite"
                       : op->view != nullptr                               ? "view"
                                                                           : "shape";
    entries.append(nb::make_tuple(op->name, op->since, form));
  }
  return entries;
}

}  // namespace graphkiln
