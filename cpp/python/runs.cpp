#include "python/runs.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/system/cancellation.h"
#include "python/arrays.h"
#include "python/dlpack.h"
#include "python/gil.h"
#include "runtime/execute/session.h"

namespace graphkiln {
namespace {

using namespace nb::literals;
using TensorList = std::vector<Tensor>;

TensorList tensors_of(const nb::list& values, const Model& model, nb::list& keep, Items mode) {
  TensorList tensors;
  tensors.reserve(values.size());
  for (const nb::handle value : values) {
    const std::string& name = model.signature().inputs.at(tensors.size()).name;
    try {
      Tensor lent = from_dlpack(value, model.device(), keep);
      tensors.push_back(lent ? std::move(lent) : from_python(value, keep, mode));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      raise(Fault::Input, cat("input ", quote(name), ": ", nb::str(error.value()).c_str()));
    } catch (const Error& error) {
      raise(Fault::Input, cat("input ", quote(name), ": ", error.what()));
    }
  }
  return tensors;
}

// Calls `compute` on the values as the model's inputs, without the GIL.
nb::list call(const Model& model, const nb::list& values,
              FunctionRef<TensorList(TensorList)> compute, Items mode = Items::Copied) {
  nb::list keep;
  TensorList tensors = tensors_of(values, model, keep, mode);
  {
    const Interruptible unlocked;
    // Whoever lent those may still be writing them, on a stream of its own, and may do so again as
    // soon as this returns.
    const bool borrows = model.device() != nullptr && std::ranges::any_of(tensors, Device::is_lent);
    if (borrows) model.device()->synchronize();
    tensors = compute(std::move(tensors));
    if (borrows) model.device()->synchronize();
  }
  nb::list results;
  for (const Tensor& tensor : tensors)
    results.append(Device::of(tensor) != nullptr ? to_dlpack(tensor) : to_python(tensor));
  return results;
}

nb::list run(const Model& model, const nb::list& values, const RunOptions& options) {
  return call(
      model, values, [&](TensorList inputs) { return model.run(std::move(inputs), options); },
      Items::Borrowed);
}

nb::list run(Session& session, const nb::list& values, const RunOptions& options) {
  return call(session.model(), values,
              [&](TensorList inputs) { return session.run(std::move(inputs), options); });
}

// Each destination is None, or an array's bytes, type and shape.
nb::list run_for(const Model& model, const nb::list& values,
                 std::optional<std::vector<size_t>> outputs, const nb::list& described,
                 std::vector<size_t> resident) {
  nb::list keep;
  TensorList destinations;
  for (const nb::handle entry : described) {
    Tensor& tensor = destinations.emplace_back();
    if (entry.is_none()) continue;
    tensor = from_python(nb::object(entry[0]), keep);
    tensor.dtype = static_cast<DType>(nb::cast<int>(entry[1]));
    tensor.shape = nb::cast<Shape>(entry[2]);
  }
  const RequestedOutputs requested{.outputs = std::move(outputs), .resident = std::move(resident)};
  return call(model, values, [&](TensorList inputs) {
    return model.run(std::move(inputs), {}, requested, destinations);
  });
}

template <class Runner>
nb::list profile(Runner& runner, const nb::list& values) {
  std::vector<StepTiming> timings;
  run(runner, values, {.profile = &timings});
  nb::list rows;
  for (const StepTiming& t : timings)
    rows.append(nb::make_tuple(to_python(t.node), t.kernel, t.seconds, t.flops, t.bytes,
                               t.micro_kernel, t.inner_axis));
  return rows;
}

template <class Runner>
double binding_seconds(Runner& runner, const nb::list& values) {
  double seconds = 0;
  run(runner, values, {.binding_seconds = &seconds});
  return seconds;
}

template <class Runner>
void bind_runner(auto& type) {
  type.def(
          "run", [](Runner& runner, const nb::list& values) { return run(runner, values, {}); },
          "values"_a)
      .def("profile", profile<Runner>, "values"_a,
           "Runs once; gives node, kernel, seconds, flops, bytes, micro-kernel and inner axis per "
           "step.")
      .def("binding_seconds", binding_seconds<Runner>, "values"_a,
           "Runs once; gives the time spent binding shapes.");
}

nb::list memory_plan(const Model& model, const nb::list& values) {
  std::vector<SegmentReport> plan;
  run(model, values, {.plan = &plan});
  nb::list stages;
  for (const SegmentReport& s : plan) {
    nb::list buffers;
    for (const SegmentReport::Entry& b : s.buffers) {
      buffers.append(nb::make_tuple(to_python(b.value), to_python(b.node), b.kernel, b.place,
                                    b.bytes, b.offset, b.first, b.last,
                                    b.in_place_of >= 0 ? nb::cast(b.in_place_of) : nb::none()));
    }
    stages.append(nb::make_tuple(buffers, s.steps, s.depth, s.arena, s.lower_bound,
                                 s.unpadded_lower_bound, s.device_arena));
  }
  return stages;
}

struct TimeLimit {
  void start() {
    cancellation.emplace(seconds, [this] {
      raise(Fault::Resource, cat("the run passed its timeout of ", seconds, " s"));
    });
  }

  double seconds;
  std::optional<Cancellation> cancellation;
};

struct MemoryLimit {
  // Zero stands for no limit.
  explicit MemoryLimit(size_t bytes)
      : budget(bytes > 0 ? std::make_shared<Budget>(bytes) : nullptr) {}

  std::shared_ptr<Budget> budget;
  std::optional<ContextScope> scope;
};

}  // namespace

void bind_runs(nb::module_& module, nb::class_<Model>& model) {
  bind_runner<const Model>(model);
  model
      .def("run_for", run_for, "values"_a, "outputs"_a.none(), "destinations"_a,
           "resident"_a = std::vector<size_t>())
      .def("memory_plan", memory_plan, "values"_a)
      .def("trim", &Model::trim, nb::call_guard<Unlocked>());

  nb::class_<Session> session(module, "Session");
  bind_runner<Session>(session);
  session
      .def(nb::init<const Model&, std::vector<std::pair<size_t, size_t>>, std::vector<size_t>>(),
           "model"_a, "state"_a, "resident"_a = std::vector<size_t>(),
           // Whoever holds the model's lock may need the GIL, to drop a kernel.
           nb::keep_alive<1, 2>(), nb::call_guard<Unlocked>())
      .def("initial_shapes", &Session::initial_shapes)
      .def("length", &Session::length, nb::call_guard<Unlocked>())
      .def("truncate", &Session::truncate, "length"_a, nb::call_guard<Unlocked>())
      .def("state",
           [](const Session& s) { return call(s.model(), {}, [&](auto) { return s.state(); }); })
      .def("reset", &Session::reset, nb::call_guard<Unlocked>());

  nb::class_<TimeLimit>(module, "TimeLimit", "Holds for the runs in its block.")
      .def(nb::init<double>(), "seconds"_a)
      .def("__enter__", &TimeLimit::start)
      .def("__exit__", [](TimeLimit& limit, const nb::args&) { limit.cancellation.reset(); });

  nb::class_<MemoryLimit>(module, "MemoryLimit", "Holds in its block, and for models made there.")
      .def(nb::init<size_t>(), "bytes"_a)
      .def("__enter__",
           [](MemoryLimit& limit) { limit.scope.emplace(&RunContext::budget, limit.budget.get()); })
      .def("__exit__", [](MemoryLimit& limit, const nb::args&) { limit.scope.reset(); });
}

}  // namespace graphkiln
