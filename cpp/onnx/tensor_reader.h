#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/memory.h"
#include "base/tensor.h"

namespace graphkiln {

// Decodes TensorProto messages. Where it can, a tensor stays in the file's own bytes.
class TensorReader {
 public:
  // `owner` keeps the messages alive. External data must lie in `folder`.
  TensorReader(std::shared_ptr<void> owner, std::optional<std::string> folder)
      : owner_(std::move(owner)), folder_(std::move(folder)) {}

  // A reader for messages that do not stay alive.
  TensorReader without_owner() const { return {nullptr, folder_}; }

  // Lets tensors name these bytes as their data file.
  void provide(const std::string& location, Bytes data) { files_[location] = std::move(data); }

  Tensor read(std::string_view message);
  // The result is dense. `spare` counts down the zeros that a file may still ask for.
  Tensor read_sparse(std::string_view message, int64_t& spare);

 private:
  Bytes external_data(const std::map<std::string_view, std::string_view>& entries);

  std::shared_ptr<void> owner_;
  std::optional<std::string> folder_;
  std::map<std::string, Bytes> files_;
};

std::string_view tensor_name(std::string_view message);
std::string_view sparse_tensor_name(std::string_view message);

}  // namespace graphkiln
