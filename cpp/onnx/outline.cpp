#include "onnx/outline.h"

#include <algorithm>
#include <array>

#include "base/system/cancellation.h"
#include "onnx/wire.h"

namespace graphkiln {
namespace {

constexpr size_t kLeastGap = 16 << 10;
constexpr size_t kLongestFieldHeader = 20;
constexpr int kDeepest = 256;

enum class Part : uint8_t { Other, Model, Function, Graph, Node, Attribute, Tensor, Data };

// The fields that lead to a tensor's data.
Part part_in(Part outer, uint32_t field) {
  using enum Part;
  constexpr auto paths = std::to_array<std::tuple<Part, uint32_t, Part>>({
      {Model, 7, Graph},
      {Model, 25, Function},
      {Function, 7, Node},
      {Graph, 1, Node},
      {Graph, 5, Tensor},
      {Node, 5, Attribute},
      {Attribute, 5, Tensor},
      {Attribute, 6, Graph},
      {Tensor, 9, Data},
  });
  for (const auto& [from, number, to] : paths) {
    if (from == outer && number == field) return to;
  }
  return Other;
}

// Fills a blank image of a file from front to back.
struct Filler {
  const File& file;
  char* image;
  size_t done = 0;

  size_t end_of(std::string_view part) const { return part.data() + part.size() - image; }

  void fill(std::string_view part) {
    if (end_of(part) <= done) return;
    check_cancelled();
    const size_t end = std::min(std::max(end_of(part), done + kLeastGap / 4), file.size());
    file.copy(done, end - done, image + done);
    done = end;
  }

  void walk(std::string_view message, Part outer, int depth) {
    for (Fields fields(message); !fields.rest().empty();) {
      fill(fields.rest().substr(0, kLongestFieldHeader));
      const Part part = part_in(outer, fields.next());
      if (!fields.has_bytes()) continue;
      const std::string_view bytes = fields.bytes();
      if (part == Part::Other || bytes.size() < kLeastGap || depth == kDeepest) {
        fill(bytes);
      } else if (part == Part::Data) {
        done = std::max(done, end_of(bytes));
      } else {
        walk(bytes, part, depth + 1);
      }
    }
  }
};

}  // namespace

Outline::Outline(std::shared_ptr<File> file) {
  if (!file->is_on_disk()) {
    message_ = file->read(0, file->size());
    return;
  }
  file_ = std::move(file);
  message_.owner = reserve_pages(file_->size());
  char* const image = static_cast<char*>(message_.owner.get());
  message_.view = {image, file_->size()};
  Filler{*file_, image}.walk(message_.view, Part::Model, 0);
}

Bytes Outline::data_of(std::string_view raw_data) const {
  if (!file_ || raw_data.size() < kLeastGap) return {raw_data, message_.owner};
  return file_->weights(raw_data.data() - message_.view.data(), raw_data.size());
}

}  // namespace graphkiln
