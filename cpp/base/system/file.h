#pragma once

#include <sys/stat.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "base/system/memory.h"
#include "base/system/truncation.h"

namespace graphkiln {

// A file of a model. While this lives it can be read, even if it has lost its name, and whatever
// others do to it ends in an error at worst.
class File {
 public:
  // What `weights` gives.
  enum class Access : uint8_t {
    Copy,
    Map,     // the file's own pages, so others must leave it alone
    Borrow,  // the same, for a reader that calls `check_version` when it has done with them
  };

  File(std::string path, Access access);
  explicit File(Bytes contents) : contents_(std::move(contents)) {}

  size_t size() const { return contents_.view.size(); }
  bool is_on_disk() const { return !path_.empty(); }

  // Copies a range, unless `to` is null, and returns its CRC-32.
  uint32_t copy(size_t offset, size_t length, char* to) const;
  // A range as it is now.
  Bytes read(size_t offset, size_t length) const;
  // A range that holds a tensor. It is what it was when first asked for, or this fails. Threads may
  // share the file once each range has been asked for, or after `expect`.
  Bytes weights(size_t offset, size_t length);

  // Says what the checksums of all the tensors are, by offset and length.
  void expect(const std::map<std::pair<size_t, size_t>, uint32_t>& checksums);
  // Compares those that `weights` has not.
  void check_weights();
  // Fails if the file has been written to since it was opened.
  void check_version() const;

 private:
  struct Checksum {
    uint32_t value;
    std::atomic<bool> has_matched = false;
  };

  Bytes view(size_t offset, size_t length) const;
  void compare(size_t offset, Checksum& expected, uint32_t actual) const;

  std::string path_;
  Access access_ = Access::Map;
  bool is_listed_ = false;
  struct stat status_ = {};
  // A mapping keeps hold of a file, and unlike a descriptor it is not scarce.
  Bytes contents_;
  std::optional<TruncationGuard> guard_;
  std::map<std::pair<size_t, size_t>, Checksum> checksums_;
};

}  // namespace graphkiln
