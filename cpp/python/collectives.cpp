#include "python/collectives.h"

#include "base/system/cores.h"
#include "base/system/memory.h"
#include "ops/control/collectives.h"
#include "ops/core/call.h"
#include "python/arrays.h"
#include "python/gil.h"
#include "python/handles.h"

namespace graphkiln {
namespace {

// The arrays are views of the arena, and Python keeps none of them.
int64_t call_mpi(const Call& call) {
  const Locked locked;
  nb::list outputs;
  for (size_t i = 0; i < call.output_count(); ++i) outputs.append(to_python(call.out(i)));
  const auto rank = [&](std::string_view name) { return call.attributes.integer(name, 0); };
  const nb::object perform =
      nb::module_::import_("graphkiln.distributed.collectives").attr("perform");
  return nb::cast<int64_t>(
      perform(to_python(call.node.type), call.has(0) ? to_python(call.in(0)) : nb::none(), outputs,
              rank(call.node.type == "Broadcast" ? "root" : "source"), rank("destination")));
}

}  // namespace

void bind_collectives(nb::module_& module) {
  set_transport(call_mpi);
  module.def("available_cores", available_cores, "Physical ones, by affinity and cgroup quota.");
  module.def(
      "release_pages",
      [](const ValueHandle& value) {
        const Tensor& weight = value.get().constant();
        release_pages(weight.owner, weight.data, weight.bytes());
      },
      nb::arg("constant"),
      "Drops from memory what has been read of it, if it is in a mapped file.");
}

}  // namespace graphkiln
