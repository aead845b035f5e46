#pragma once

#include <string_view>

namespace graphkiln {

// While it lives, pages that a file's mapping loses to truncation read as zeros, where they would
// raise SIGBUS. Whoever has read the mapping must then ask whether any were lost.
class TruncationGuard {
 public:
  explicit TruncationGuard(std::string_view mapping);
  TruncationGuard(const TruncationGuard&) = delete;
  TruncationGuard& operator=(const TruncationGuard&) = delete;
  ~TruncationGuard();

  bool has_lost_pages() const;

  struct Range;

 private:
  Range* range_;
};

}  // namespace graphkiln
