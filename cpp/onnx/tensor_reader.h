#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/tensor/tensor.h"
#include "onnx/outline.h"

namespace graphkiln {

// Decodes the TensorProto messages of one model. Where it can, a tensor stays in the bytes that the
// outline or a data file gives.
class TensorReader {
 public:
  // External data must lie in `folder`. A link there may lead to the folder of the file that
  // `model_path` resolves to.
  explicit TensorReader(Outline outline = Outline(), std::optional<std::string> folder = {},
                        File::Access access = File::Access::Copy, std::string model_path = "")
      : outline_(std::move(outline)),
        folder_(std::move(folder)),
        access_(access),
        model_path_(std::move(model_path)) {}

  // A reader for other messages, which do not stay alive.
  TensorReader without_owner() const {
    return TensorReader(Outline(), folder_, File::Access::Copy, model_path_);
  }
  std::string_view message() const { return outline_.message(); }

  // Lets tensors name this as their data file.
  void provide(const std::string& location, std::shared_ptr<File> file) {
    files_[location] = std::move(file);
  }

  const auto& files() const { return files_; }

  Tensor read(std::string_view message);
  // The result is dense. `spare` counts down the zeros that a file may still ask for.
  Tensor read_sparse(std::string_view message, int64_t& spare);

 private:
  Bytes external_data(const std::map<std::string_view, std::string_view>& entries, DType dtype,
                      const Shape& shape);

  Outline outline_;
  std::optional<std::string> folder_;
  File::Access access_;
  std::string model_path_;
  std::map<std::string, std::shared_ptr<File>> files_;
};

std::string_view tensor_name(std::string_view message);
std::string_view sparse_tensor_name(std::string_view message);

}  // namespace graphkiln
