#pragma once

#include <unordered_map>

#include "base/system/fork.h"
#include "runtime/bind/rebinder.h"

namespace graphkiln {

// The segments of one schedule, by the shapes that they were bound to. Their number is bounded.
class PlanCache {
 public:
  // A segment on loan to one run.
  struct Lease {
    size_t begin;
    std::shared_ptr<const Segment> shared;
    std::unique_ptr<Rebinder> own;

    const Segment& segment() const { return own ? own->segment() : *shared; }
  };

  PlanCache(const Schedule& schedule, const Backend& backend, size_t margin);

  Lease borrow(size_t begin, std::span<const Slot> slots);
  void give_back(Lease lease);
  void clear();

 private:
  struct Entry {
    std::vector<std::shared_ptr<const Segment>> kept;  // the most recently used first
    std::vector<std::unique_ptr<Rebinder>> rebinders;  // at most one per run at once
    std::vector<size_t> misses;                        // hashes of the latest shapes not found
  };

  bool recurs(Entry& entry, std::span<const Slot> slots) const;

  const Schedule& schedule_;
  const Backend& backend_;
  size_t margin_;
  bool grows_;
  std::unordered_map<size_t, Entry> entries_;  // by first node
  Mutex mutex_{[this] { abandon(entries_); }};
};

}  // namespace graphkiln
