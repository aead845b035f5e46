#pragma once

#include <algorithm>
#include <cstddef>
#include <ranges>
#include <vector>

namespace graphkiln {

// What a run has overwritten in its state. It puts that back when it ends, unless it is committed.
class UndoLog {
 public:
  UndoLog() = default;
  UndoLog(const UndoLog&) = delete;
  UndoLog& operator=(const UndoLog&) = delete;
  ~UndoLog() {
    for (const Entry& entry : std::views::reverse(entries_))
      std::ranges::copy(entry.bytes, entry.place);
  }

  void save(std::byte* place, size_t bytes) { entries_.push_back({place, {place, place + bytes}}); }
  void commit() { entries_.clear(); }

 private:
  struct Entry {
    std::byte* place;
    std::vector<std::byte> bytes;
  };
  std::vector<Entry> entries_;
};

}  // namespace graphkiln
