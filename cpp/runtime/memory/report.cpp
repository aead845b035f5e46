#include "runtime/memory/report.h"

#include "base/system/memory.h"
#include "runtime/memory/planner.h"

namespace graphkiln {

SegmentReport report_on(const Segment& segment, const Schedule& schedule, size_t begin, int depth) {
  SegmentReport report{.schedule = &schedule,
                       .begin = begin,
                       .depth = depth,
                       .steps = segment.steps.size(),
                       .arena = segment.arena_bytes,
                       .device_arena = segment.device_arena_bytes,
                       .lower_bound = most_live_bytes(segment.buffers, false, kAlignment),
                       .unpadded_lower_bound = most_live_bytes(segment.buffers, false, 1)};
  std::vector<int> entry_of(segment.buffers.size(), -1);
  for (size_t i = 0; i < segment.buffers.size(); ++i) {
    const Buffer& buffer = segment.buffers[i];
    const bool in_arena = buffer.home == Buffer::Home::Arena;
    if (buffer.first < 0 || (!in_arena && buffer.home != Buffer::Home::Heap)) continue;
    const Step& step = segment.steps[buffer.first];
    entry_of[i] = static_cast<int>(report.buffers.size());
    report.buffers.push_back(
        {.value = buffer.value >= 0 ? schedule.values[buffer.value]->name : "",
         .node = step.node->origin,
         .kernel = step.kernel,
         .place = !in_arena          ? "result"
                  : buffer.on_device ? "device"
                                     : "arena",
         .bytes = buffer.bytes(),
         .offset = buffer.offset,
         .first = buffer.first,
         .last = buffer.last,
         .in_place_of = buffer.in_place_of >= 0 ? entry_of[buffer.in_place_of] : -1});
  }
  return report;
}

}  // namespace graphkiln
