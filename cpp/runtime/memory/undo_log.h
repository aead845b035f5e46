#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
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
    for (const Entry& entry : std::views::reverse(entries_)) {
      std::ranges::copy(entry.bytes, entry.place);
      try {
        if (entry.restore) entry.restore();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the run's own error is out
      }
    }
  }

  void save(std::byte* place, size_t bytes) { entries_.push_back({place, {place, place + bytes}}); }
  // For memory that the host cannot touch.
  void add(std::function<void()> restore) { entries_.push_back({.restore = std::move(restore)}); }
  void commit() { entries_.clear(); }

 private:
  struct Entry {
    std::byte* place = nullptr;
    std::vector<std::byte> bytes;
    std::function<void()> restore;
  };
  std::vector<Entry> entries_;
};

}  // namespace graphkiln
