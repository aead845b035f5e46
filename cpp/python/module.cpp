#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "backends/cpu/backend.h"
#include "backends/cpu/microkernels/elementwise.h"
#include "backends/cpu/processor.h"
#include "base/system/cores.h"
#include "base/system/thread_pool.h"
#include "graph/editing.h"
#include "onnx/tensor_reader.h"
#include "optimizer/engine/options.h"
#include "python/arrays.h"
#include "python/collectives.h"
#include "python/custom.h"
#include "python/devices.h"
#include "python/gil.h"
#include "python/handles.h"
#include "python/operators.h"
#include "python/runs.h"
#include "python/source.h"
#include "runtime/execute/model.h"

namespace graphkiln {
namespace {

using namespace nb::literals;

void set_error(Fault fault, std::string_view message) {
  constexpr std::array names{"ModelError", "UnsupportedError", "InputError", "ResourceError"};
  const nb::object type =
      nb::module_::import_("graphkiln.errors").attr(names.at(static_cast<size_t>(fault)));
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
  PyErr_SetObject(type.ptr(), text.ptr());
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    set_error(error.fault(), error.what());
  } catch (const std::bad_alloc&) {
    set_error(Fault::Resource, "out of memory");
  } catch (const std::length_error&) {
    set_error(Fault::Resource, "out of memory");
  }
}

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

Model* compile(const GraphHandle& graph, int threads, bool tuned, const DeviceHandle* device,
               const std::vector<std::string>& disabled, bool lower, const nb::dict& planners,
               bool mmap, Precision precision, const nb::dict& layer_precisions) {
  auto backend = device != nullptr ? device->backend
                 : tuned           ? cpu::backend()
                                   : std::make_shared<const Backend>();
  backend = with_own_kernels(std::move(backend), planners);
  OptimizerOptions options({disabled.begin(), disabled.end()});
  options.precision = precision;
  for (const auto [origin, own] : layer_precisions)
    options.layer_precisions.emplace(view_of(nb::cast<nb::bytes>(origin)),
                                     nb::cast<Precision>(own));
  Imported taken = graph.take();
  const Interruptible unlocked;
  if (threads <= 0) threads = available_cores();
  const ThreadTeam team(threads);
  if (!mmap) own_weights(*taken.graph, taken.signature.defaults);
  if (lower) lower_for(*backend, *taken.graph, tuned);
  return new Model(std::move(taken), backend, threads);
}

GraphHandle lowered_graph(const Model& model) {
  return GraphHandle::of({clone(model.graph()), model.signature()});
}

nb::tuple describe(const ValueInfo& info, bool has_default) {
  nb::object shape = nb::none();
  if (info.shape) {
    nb::list axes;
    for (const auto& [size, label] : *info.shape) {
      axes.append(size >= 0       ? nb::cast(size)
                  : label.empty() ? nb::object(nb::none())
                                  : to_python(label));
    }
    shape = nb::tuple(axes);
  }
  return nb::make_tuple(to_python(info.name), static_cast<int>(info.dtype),
                        static_cast<int>(info.item), shape, info.optional || has_default);
}

nb::list describe_inputs(const Model& model) {
  nb::list specs;
  const Signature& signature = model.signature();
  for (size_t i = 0; i < signature.inputs.size(); ++i) {
    specs.append(describe(signature.inputs[i], static_cast<bool>(signature.defaults[i])));
  }
  return specs;
}

nb::list describe_outputs(const Model& model) {
  nb::list specs;
  for (size_t i = 0; i < model.signature().outputs.size(); ++i) {
    // What we inferred outranks what the model declares, which exporters get wrong.
    ValueInfo info = model.signature().outputs[i];
    const Fact& fact = model.graph().outputs()[i]->fact;
    if (fact.dtype != DType::Undefined) info.dtype = fact.dtype;
    if (fact.shape && is(fact.dtype, Tensors)) {
      if (!info.shape || info.shape->size() != fact.shape->size())
        info.shape.emplace(fact.shape->size());
      for (size_t axis = 0; axis < fact.shape->size(); ++axis) {
        if ((*fact.shape)[axis].is_constant())
          (*info.shape)[axis].size = (*fact.shape)[axis].value();
      }
    }
    specs.append(describe(info, false));
  }
  return specs;
}

nb::list operator_types(const Model& model) {
  nb::list types;
  for (const Node& node : model.graph().nodes) types.append(node.type);
  return types;
}

nb::dict micro_kernels() {
  nb::dict entries;
  for (const cpu::MicroKernel* kernel : cpu::usable_micro_kernels())
    entries[kernel->name] = kernel == &cpu::micro_kernel(kernel->operands);
  return entries;
}

nb::dict metadata(const Model& model) {
  nb::dict entries;
  for (const auto& [key, value] : model.signature().metadata)
    entries[to_python(key)] = to_python(value);
  return entries;
}

std::vector<std::string_view> program_operations() {
  std::vector<std::string_view> names;
  for (const auto& routine : cpu::routines<cpu::ElementRoutines>().all)
    names.emplace_back(routine.name);
  return names;
}

}  // namespace

NB_MODULE(_core, module) {
  module.doc() = "Graphkiln's native core. Private: use the graphkiln package.";
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  guard_exit();

  bind_collectives(module);
  bind_custom(module);
  bind_devices(module);
  bind_graphs(module);
  bind_sources(module);

  nb::class_<Model> model(module, "Model");
  model.def("inputs", describe_inputs)
      .def("outputs", describe_outputs)
      .def("metadata", metadata)
      .def("graph", lowered_graph, "A copy of the lowered graph, which shares its weights.")
      .def("threads", &Model::threads)
      .def("operator_types", operator_types, "The nodes that remain after optimization, in order.");
  bind_runs(module, model);

  nb::enum_<Precision>(module, "Precision")
      .value("AS_FILE", Precision::AsFile)
      .value("BITS_32", Precision::Bits32)
      .value("BITS_16", Precision::Bits16)
      .value("BITS_8", Precision::Bits8);
  module.def("compile", compile, "graph"_a, "threads"_a, "tuned"_a, "device"_a.none(), "disabled"_a,
             "lower"_a, "planners"_a, "mmap"_a = false, "precision"_a = Precision::AsFile,
             "layer_precisions"_a = nb::dict(), "Makes a model of a graph, which it uses up.");
  module.def(
      "read_tensor",
      [](const nb::bytes& data) {
        const Tensor tensor = TensorReader().read(view_of(data));
        return nb::make_tuple(to_python(tensor_name(view_of(data))), to_python(tensor));
      },
      "data"_a, "The name and value of a serialized TensorProto.");
  module.def("operators", describe_operators, "Per entry: name, oldest opset, and how it runs.");
  module.def("instruction_set", cpu::instruction_set);
  module.def("program_operations", program_operations,
             "What each opcode of a fused node's element-wise program computes.");
  module.def("micro_kernels", micro_kernels,
             "The GEMM kernels that can run here, each with whether it is the one in use.");
}

}  // namespace graphkiln
