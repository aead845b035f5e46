#pragma once

#include <memory>

#include "base/system/file.h"

namespace graphkiln {

// A serialized model without the data of its large tensors. Those are gaps, which take no memory,
// so that each tensor can be read to a place of its own and freed once it is packed.
class Outline {
 public:
  // A message that is in memory, whole. Without an owner, it does not stay there.
  explicit Outline(Bytes message = {}) : message_(std::move(message)) {}
  explicit Outline(std::shared_ptr<File> file);

  std::string_view message() const { return message_.view; }
  // The bytes that a tensor's field `raw_data` stands for.
  Bytes data_of(std::string_view raw_data) const;

 private:
  Bytes message_;
  std::shared_ptr<File> file_;  // null if there are no gaps
};

}  // namespace graphkiln
