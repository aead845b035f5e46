#include "python/devices.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "backends/cpu/backend.h"
#include "backends/device/backend.h"
#include "backends/device/fusion.h"
#include "backends/device/lowering.h"
#include "optimizer/engine/options.h"
#include "optimizer/passes/decompose.h"
#include "python/handles.h"

namespace graphkiln {
namespace {

using namespace nb::literals;
using Row = std::tuple<std::string, int64_t, int64_t, int, std::string>;

device::Findings findings_of(const std::vector<Row>& rows) {
  device::Findings findings;
  for (const auto& [op, operand, result, slot, fault] : rows)
    findings.add(op, dtype_from_onnx(operand), dtype_from_onnx(result), slot, fault);
  return findings;
}

std::vector<std::string> device_operators(const GraphHandle& handle, const std::vector<Row>& rows,
                                          bool optimize, const std::vector<std::string>& disabled) {
  const device::Findings findings = findings_of(rows);
  const OptimizerOptions options({disabled.begin(), disabled.end()});
  const Imported taken = handle.take();
  if (optimize) device::fuse(*taken.graph, findings);
  decompose(*taken.graph, [&](const Node& node) { return device::can_lower(findings, node); });
  const std::set<std::string> names = device::operators_for(findings, *taken.graph);
  return {names.begin(), names.end()};
}

DeviceHandle open_device(uintptr_t plugin, const std::string& kind, int index,
                         device::Strays strays, const std::vector<Row>& rows,
                         const std::string& name, bool fallback, const nb::bytes& choices,
                         bool afresh) {
  device::Findings findings = findings_of(rows);
  findings.choices = std::make_shared<device::Choices>(choices.c_str(), afresh);
  auto queue = std::make_shared<device::Queue>(*reinterpret_cast<const gk_plugin*>(plugin), kind,
                                               index, std::move(strays));
  return {std::make_shared<device::PluginBackend>(std::move(queue), std::move(findings), name,
                                                  fallback ? cpu::backend() : nullptr)};
}

nb::list placements(const DeviceHandle& handle) {
  nb::list rows;
  for (const auto& [node, obstacle] :
       static_cast<const device::PluginBackend&>(*handle.backend).placements()) {
    rows.append(nb::make_tuple(to_python(node), to_python(obstacle)));
  }
  return rows;
}

}  // namespace

void bind_devices(nb::module_& module) {
  nb::class_<DeviceHandle>(module, "Device", "An open device, for loading one model.")
      .def("placements", placements, "Each node, and what keeps it off the device, if anything.");
  module.def(
      "open_device", open_device, "plugin"_a, "kind"_a, "index"_a, "strays"_a, "findings"_a,
      "name"_a, "fallback"_a, "choices"_a, "afresh"_a,
      "`plugin` is the address of a gk_plugin, and `choices` the file of the fastest routes.");
  module.def("device_operators", device_operators, "graph"_a, "findings"_a, "optimize"_a,
             "disabled"_a,
             "The operators that a device with these findings may call. It uses the graph up.");
}

}  // namespace graphkiln
