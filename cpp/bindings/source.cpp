#include "bindings/source.h"

#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstring>
#include <mutex>

#include "base/build_id.h"
#include "bindings/facts.h"
#include "bindings/gil.h"
#include "bindings/handles.h"
#include "bindings/operators.h"
#include "onnx/tensor_reader.h"
#include "onnx/wire.h"
#include "ops/restorable.h"

namespace graphkiln {
namespace {

using namespace nb::literals;

// A model's bytes and the data files that it has named. They stay mapped, so that it can be
// imported again whatever becomes of their paths.
class Source {
 public:
  Source(Bytes message, std::optional<std::string> folder)
      : message_(std::move(message)), tensors_(message_.owner, std::move(folder)) {}

  size_t size() const { return message_.view.size(); }

  nb::any read(size_t offset, size_t length) const {
    const Bytes bytes = slice(offset, length);
    return as_any(read_only({DType::UInt8,
                             {std::ssize(bytes.view)},
                             const_cast<char*>(bytes.view.data()),
                             bytes.owner}));
  }

  Source* part(size_t offset, size_t length, bool lowered) const {
    auto part = std::make_unique<Source>(slice(offset, length), std::nullopt);
    part->tensors_.provide(".", message_);
    part->dialect_ = lowered ? Dialect::Lowered : Dialect::Simplified;
    return part.release();
  }

  GraphHandle graph() {
    const Interruptible unlocked;
    const std::scoped_lock lock(mutex_);
    const FunctionSource functions = dialect_ == Dialect::Standard ? standard_function : nullptr;
    return GraphHandle::of(import_onnx(message_.view, tensors_, functions, dialect_));
  }

  nb::dict description() const {
    nb::dict entries;
    Fields model(message_.view);
    for (uint32_t number = model.next(); number != 0; number = model.next()) {
      if (number == 2) entries["producer_name"] = to_python(model.bytes());
      if (number == 3) entries["producer_version"] = to_python(model.bytes());
      if (number == 4) entries["domain"] = to_python(model.bytes());
      if (number == 5) entries["model_version"] = model.integer();
      if (number == 6) entries["doc_string"] = to_python(model.bytes());
      if (number != 7) continue;
      Fields graph(model.bytes());
      for (uint32_t field = graph.next(); field != 0; field = graph.next()) {
        if (field == 2) entries["graph_name"] = to_python(graph.bytes());
        if (field == 10) entries["graph_doc_string"] = to_python(graph.bytes());
      }
    }
    return entries;
  }

 private:
  Bytes slice(size_t offset, size_t length) const {
    require(offset <= size() && length <= size() - offset, "it is truncated");
    return {message_.view.substr(offset, length), message_.owner};
  }

  Bytes message_;
  TensorReader tensors_;
  Dialect dialect_ = Dialect::Standard;
  std::recursive_mutex mutex_;  // a signal handler may import it again
};

// Weights point into the model's bytes, and may be freed without the GIL.
Source* copy_of(const nb::bytes& bytes) {
  const std::shared_ptr<void> memory = allocate_pages(bytes.size());
  std::memcpy(memory.get(), bytes.c_str(), bytes.size());
  return new Source({{static_cast<const char*>(memory.get()), bytes.size()}, memory}, std::nullopt);
}

}  // namespace

void bind_sources(nb::module_& module) {
  nb::class_<Source>(module, "Source", "The bytes of a model.")
      .def_static(
          "open",
          [](const nb::bytes& path, const nb::bytes& folder) {
            return new Source(map_file(text_from_python(path)), text_from_python(folder));
          },
          "path"_a, "folder"_a, "`folder` is where its external data lies.")
      .def_static("of", copy_of, "data"_a)
      .def_prop_ro("size", &Source::size)
      .def("read", &Source::read, "offset"_a, "length"_a,
           "Some of the bytes as an array, without a copy.")
      .def("part", &Source::part, "offset"_a, "length"_a, "lowered"_a,
           "A graph inside a .kiln file.")
      .def("graph", &Source::graph, "Imports it anew.")
      .def("description", &Source::description, "Its producer, version, name and documentation.");
  module.def("build_id", build_id);
  module.def("restorable_operators", restorable_ops);
}

}  // namespace graphkiln
