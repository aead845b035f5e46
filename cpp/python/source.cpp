#include "python/source.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstring>

#include "base/system/build_id.h"
#include "base/system/cores.h"
#include "base/system/crc32.h"
#include "base/system/thread_pool.h"
#include "onnx/tensor_reader.h"
#include "onnx/wire.h"
#include "python/facts.h"
#include "python/gil.h"
#include "python/handles.h"
#include "python/operators.h"

namespace graphkiln {
namespace {

using namespace nb::literals;

// Weights point into these bytes, and may be freed without the GIL.
Bytes copy_of(const nb::bytes& bytes, std::shared_ptr<void> (*allocator)(size_t)) {
  const std::shared_ptr<void> memory = allocator(bytes.size());
  std::memcpy(memory.get(), bytes.c_str(), bytes.size());
  return {{static_cast<const char*>(memory.get()), bytes.size()}, memory};
}

struct Reading {
  explicit Reading(int threads) : team(threads) {}
  Interruptible unlocked;
  ThreadTeam team;
};

// A model's file, and the data files that it has named. It can be imported again, and then gives
// the same graph or an error. Threads may share it once it has been imported, or if it is a part.
class Source {
 public:
  Source(std::shared_ptr<File> file, std::optional<std::string> folder, File::Access access,
         int threads, std::string path = "")
      : file_(std::move(file)),
        path_(std::move(path)),
        folder_(std::move(folder)),
        access_(access),
        threads_(threads > 0 ? threads : available_cores()) {}

  size_t size() const { return file_->size(); }

  nb::any read(size_t offset, size_t length) const {
    const Bytes bytes = file_->read(offset, length);
    return as_any(read_only({DType::UInt8,
                             {std::ssize(bytes.view)},
                             const_cast<char*>(bytes.view.data()),
                             bytes.owner}));
  }

  uint32_t checksum() const {
    const Reading reading(threads_);
    return file_->copy(0, size(), nullptr);
  }

  void expect(const std::map<std::pair<size_t, size_t>, uint32_t>& checksums) const {
    file_->expect(checksums);
  }

  void check_weights() const {
    const Reading reading(threads_);
    file_->check_weights();
  }

  void check_version() const {
    file_->check_version();
    if (!tensors_) return;
    for (const auto& [location, file] : tensors_->files()) file->check_version();
  }

  Source* part(const nb::bytes& message, bool lowered) const {
    auto part = std::make_unique<Source>(file_, std::nullopt, access_, threads_);
    part->tensors_.emplace(Outline(copy_of(message, reserve_pages))).provide(".", file_);
    part->dialect_ = lowered ? Dialect::Lowered : Dialect::Simplified;
    return part.release();
  }

  GraphHandle graph() {
    const Reading reading(threads_);
    const FunctionSource functions = dialect_ == Dialect::Standard ? standard_function : nullptr;
    return GraphHandle::of(import_onnx(tensors().message(), tensors(), functions, dialect_));
  }

  nb::dict description() {
    nb::dict entries;
    Fields model(tensors().message());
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
  TensorReader& tensors() {
    return tensors_ ? *tensors_ : tensors_.emplace(Outline(file_), folder_, access_, path_);
  }

  std::shared_ptr<File> file_;
  std::string path_;
  std::optional<std::string> folder_;
  File::Access access_;
  int threads_;
  std::optional<TensorReader> tensors_;
  Dialect dialect_ = Dialect::Standard;
};

Source* open_source(const nb::bytes& path, const nb::bytes& folder, File::Access access,
                    int threads) {
  return new Source(std::make_shared<File>(text_from_python(path), access),
                    text_from_python(folder), access, threads, text_from_python(path));
}

Source* source_of(const nb::bytes& data, const std::optional<nb::bytes>& folder) {
  return new Source(std::make_shared<File>(copy_of(data, allocate_pages)),
                    folder ? std::optional(text_from_python(*folder)) : std::nullopt,
                    File::Access::Copy, 1);
}

uint32_t checksum_of(const nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>& buffer) {
  const Unlocked unlocked;
  return crc32({reinterpret_cast<const char*>(buffer.data()), buffer.size()});
}

}  // namespace

void bind_sources(nb::module_& module) {
  nb::enum_<File::Access>(module, "Access", "How weights are taken from a file.")
      .value("COPY", File::Access::Copy)
      .value("MAP", File::Access::Map)
      .value("BORROW", File::Access::Borrow, "Mapped until `check_version`.");
  nb::class_<Source>(module, "Source", "The bytes of a model.")
      .def_static("open", open_source, "path"_a, "folder"_a, "access"_a = File::Access::Copy,
                  "threads"_a = 0, "`folder` is where its external data lies.")
      .def_static("of", source_of, "data"_a, "folder"_a = nb::none())
      .def_prop_ro("size", &Source::size)
      .def("read", &Source::read, "offset"_a, "length"_a, "Some of the bytes, as an array.")
      .def("checksum", &Source::checksum, "The CRC-32 of the whole file.")
      .def("expect", &Source::expect, "checksums"_a,
           "Gives the CRC-32 of each tensor in a .kiln file, by its offset and length.")
      .def("check_weights", &Source::check_weights, "Compares those that no import has.")
      .def("check_version", &Source::check_version, "Fails if a file has been written to.")
      .def("part", &Source::part, "message"_a, "lowered"_a, "A graph from a .kiln file.")
      .def("graph", &Source::graph, "Imports it anew.")
      .def("description", &Source::description, "Its producer, version, name and documentation.");
  module.def("crc32", checksum_of, "buffer"_a, nb::sig("def crc32(buffer: object) -> int"),
             "As `zlib.crc32`, of a buffer of bytes.");
  module.def("build_id", build_id);
}

}  // namespace graphkiln
