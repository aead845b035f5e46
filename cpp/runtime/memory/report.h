#pragma once

#include <string>
#include <vector>

#include "runtime/bind/segment.h"
#include "runtime/plan/schedule.h"

namespace graphkiln {

// How one segment uses memory.
struct SegmentReport {
  struct Entry {
    std::string value, node;  // the value is nameless for a workspace or a temporary
    std::string_view kernel, place;
    size_t bytes, offset;
    int first, last;
    int in_place_of;  // an earlier entry, or -1
  };

  const Schedule* schedule;
  size_t begin;
  int depth;  // how many bodies lie around it
  size_t steps, arena, device_arena, lower_bound, unpadded_lower_bound;
  std::vector<Entry> buffers;
};

SegmentReport report_on(const Segment& segment, const Schedule& schedule, size_t begin, int depth);

}  // namespace graphkiln
