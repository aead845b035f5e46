#include "python/custom.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <set>

#include "ops/core/custom_ops.h"
#include "ops/core/inference.h"
#include "optimizer/engine/pattern.h"
#include "python/facts.h"
#include "python/gil.h"

namespace graphkiln {
namespace {

using namespace nb::literals;

// A Python object that any thread may copy or drop.
using Shared = std::shared_ptr<const nb::object>;

Shared share(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* held) {
            if (!nb::is_alive()) return;
            const Locked locked;
            delete held;
          }};
}

// Our own errors become the core's, which says at which node and for which inputs they arose.
void in_python(FunctionRef<void()> work) {
  const Locked locked;
  try {
    work();
  } catch (const nb::python_error& error) {
    const nb::module_ errors = nb::module_::import_("graphkiln.errors");
    const bool is_unsupported = error.matches(errors.attr("UnsupportedError"));
    if (!is_unsupported && !error.matches(errors.attr("ModelError"))) throw;
    raise(is_unsupported ? Fault::Unsupported : Fault::Model,
          text_from_python(nb::str(error.value())));
  }
}

nb::object describe(const Fact* fact) {
  if (fact == nullptr || (fact->dtype == DType::Undefined && fact->shape)) return nb::none();
  return nb::make_tuple(to_python(fact->dtype), to_python(fact->shape));
}

nb::dict describe(const Attributes& attributes) {
  nb::dict entries;
  for (const auto& [name, value] : attributes) {
    if (name != kReserved) entries[to_python(name)] = attribute_to_python(value);
  }
  return entries;
}

void infer(const nb::object& function, Inference& rule) {
  nb::list inputs;
  for (size_t i = 0; i < rule.input_count(); ++i)
    inputs.append(describe(rule.has(i) ? &rule.in(i) : nullptr));
  const nb::object results = function(inputs, describe(rule.attributes));
  require(rule.output_count() <= nb::len(results), "it has ", rule.output_count(),
          " outputs, but gives ", nb::len(results));
  for (size_t i = 0; i < rule.output_count(); ++i) {
    const nb::object dtype = results[i][0];
    rule.out(i) = {.dtype = dtype.is_none() ? DType::Undefined : dtype_from_python(dtype),
                   .shape = shape_from_python(results[i][1])};
  }
}

// Steps refer to their kernel's name for ever. The GIL guards the set.
std::string_view lasting(std::string name) {
  static auto* const names = new std::set<std::string>;
  return *names->insert(std::move(name)).first;
}

void call_python(const nb::object& run, const std::vector<View>& views, size_t reads,
                 const Frame& frame) {
  const nb::object strided = nb::module_::import_("graphkiln._base.convert").attr("strided");
  nb::list arrays;
  for (size_t i = 0; i < views.size(); ++i) {
    const View& view = views[i];
    const int64_t extent =
        view.count() == 0 ? 0 : offset_of(view, view.count() - 1, view.rank()) + 1;
    // An array that a kernel keeps goes stale, but its memory does not go away.
    const Tensor flat{view.dtype, {extent}, frame.operands[i], frame.owner(i)};
    arrays.append(strided(i < reads ? read_only(flat) : to_python(flat), view.shape, view.strides));
  }
  run(*arrays);
}

std::function<void(const Frame&)> runner(const nb::object& plan, const Launch& launch,
                                         const Node& node) {
  const Shared run = share(plan.attr("run"));
  if (nb::isinstance<nb::tuple>(*run)) {
    using Ask = const char* (*)(uintptr_t, int64_t, int64_t, uintptr_t, void* const*);
    const auto field = [&](const char* name) { return nb::cast<uintptr_t>(run->attr(name)); };
    return [run, ask = reinterpret_cast<Ask>(field("function")), entry = field("entry"),
            question = nb::cast<int64_t>(run->attr("question")),
            kernel = nb::cast<int64_t>(run->attr("kernel")), values = field("values"),
            name = launch.kernel](const Frame& frame) {
      if (const char* failure = ask(entry, question, kernel, values, frame.operands))
        fail("kernel ", name, ": ", failure);
    };
  }
  std::vector<View> views = launch.reads;
  views.insert(views.end(), launch.writes.begin(), launch.writes.end());
  return
      [run, views, reads = launch.reads.size(), name = launch.kernel, &node](const Frame& frame) {
        const Locked locked;
        try {
          call_python(*run, views, reads, frame);
        } catch (const nb::python_error& error) {
          if (!error.matches(PyExc_Exception)) throw;
          nb::module_::import_("graphkiln.custom.kernels")
              .attr("blame")(to_python(cat(node.origin, ": kernel ", name)), error.value());
        }
      };
}

void emit(Binder& binder, const nb::object& plan) {
  Launch launch{.kernel = lasting(text_from_python(plan.attr("kernel")))};
  for (const nb::handle operand : plan.attr("operands")) {
    const auto input = nb::cast<std::optional<size_t>>(operand.attr("input"));
    const auto output = nb::cast<std::optional<size_t>>(operand.attr("output"));
    const Demand demand{
        {nb::cast<Shape>(operand.attr("shape")), nb::cast<Ints>(operand.attr("strides"))},
        dtype_from_python(operand.attr("dtype")),
        nb::cast<int64_t>(operand.attr("size")),
        nb::cast<size_t>(operand.attr("alignment"))};
    if (!output) {
      launch.reads.push_back(binder.input_as(input.value(), demand));
    } else {
      launch.writes.push_back(input ? binder.overwritten_input(*input, *output, demand)
                                    : binder.output_as(*output, demand));
    }
  }
  if (const auto bytes = nb::cast<int64_t>(plan.attr("workspace")); bytes > 0)
    launch.writes.push_back(binder.temporary(DType::UInt8, {bytes}));
  launch.run = runner(plan, launch, binder.node());
  binder.emit(std::move(launch));
}

class OwnKernels final : public Backend {
 public:
  OwnKernels(std::shared_ptr<const Backend> backend, const nb::dict& planners)
      : backend_(std::move(backend)) {
    for (const auto& [type, planner] : planners)
      planners_[text_from_python(type)] = share(nb::borrow(planner));
  }

  void fuse(Graph& graph) const override { backend_->fuse(graph); }
  bool keeps_whole(const Node& node) const override { return backend_->keeps_whole(node); }
  void lower(Graph& graph) const override { backend_->lower(graph); }
  bool concatenates_in_place() const override { return backend_->concatenates_in_place(); }
  const Device* device() const override { return backend_->device(); }

  bool bind(Binder& binder) const override {
    const Node& node = binder.node();
    const auto planner = planners_.find(node.type);
    if (planner == planners_.end()) return backend_->bind(binder);
    bool planned = false;
    in_python([&] {
      nb::list inputs;
      nb::list outputs;
      for (size_t i = 0; i < node.inputs.size(); ++i)
        inputs.append(describe(binder.has(i) ? &binder.in(i) : nullptr));
      for (size_t i = 0; i < node.outputs.size(); ++i) outputs.append(describe(&binder.out(i)));
      const nb::object plan = (*planner->second)(inputs, describe(node.attributes), outputs);
      planned = !plan.is_none();
      if (planned) emit(binder, plan);
    });
    return planned || backend_->bind(binder);
  }

 private:
  std::shared_ptr<const Backend> backend_;
  std::map<std::string, Shared> planners_;
};

}  // namespace

std::shared_ptr<const Backend> with_own_kernels(std::shared_ptr<const Backend> backend,
                                                const nb::dict& planners) {
  if (nb::len(planners) == 0) return backend;
  return std::make_shared<const OwnKernels>(std::move(backend), planners);
}

void bind_custom(nb::module_& module) {
  module.def(
      "declare_operator",
      [](std::string type, const nb::callable& rule) {
        define_custom_op(std::move(type), [function = share(rule)](Inference& inference) {
          in_python([&] { infer(*function, inference); });
        });
      },
      "type"_a, "rule"_a, "The rule takes the inputs' types and shapes, and the attributes.");
  module.def(
      "withdraw_operator", [](const std::string& type) { remove_custom_op(type); }, "type"_a);
}

}  // namespace graphkiln
