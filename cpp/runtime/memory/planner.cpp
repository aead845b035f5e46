#include "runtime/memory/planner.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "base/system/memory.h"

namespace graphkiln {
namespace {

// With more blocks than this live at once, comparing each with its rivals takes too long.
constexpr int64_t kMostRivals = 512;
constexpr int kMostAttempts = 24;

// Memory that a chain of in-place buffers holds in turn.
struct Block {
  int64_t bytes;
  int first, last;
  int64_t offset = 0;
};
using Blocks = std::vector<Block>;

bool is_planned(const Buffer& buffer, bool on_device) {
  return buffer.home == Buffer::Home::Arena && buffer.on_device == on_device && buffer.first >= 0;
}

int64_t padded(size_t bytes, size_t alignment) {
  const auto unit = static_cast<int64_t>(alignment);
  return checked_add(static_cast<int64_t>(bytes), unit - 1) & -unit;
}

int step_count(const Blocks& blocks) {
  return blocks.empty() ? 0 : std::ranges::max(blocks, {}, &Block::last).last + 1;
}

// The largest sum of `weight` over the blocks that are live at one step.
int64_t most_live(const Blocks& blocks, int64_t (*weight)(const Block&)) {
  Ints changes(step_count(blocks) + 1);
  for (const Block& block : blocks) {
    changes[block.first] = checked_add(changes[block.first], weight(block));
    changes[block.last + 1] = checked_add(changes[block.last + 1], -weight(block));
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin(), checked_add);
  return std::ranges::max(changes);
}

int64_t bytes_of(const Block& block) { return block.bytes; }

// Each in turn goes into the tightest gap among the blocks that live at the same time.
int64_t place_in_order(const std::vector<Block*>& order, int steps) {
  constexpr int epoch_steps = 16;
  // Placed blocks are filed by epoch, so that a search sees only its neighbours in time.
  std::vector<std::vector<const Block*>> epochs(steps / epoch_steps + 1);
  std::vector<const Block*> rivals;
  int64_t size = 0;
  for (Block* block : order) {
    rivals.clear();
    for (int epoch = block->first / epoch_steps; epoch <= block->last / epoch_steps; ++epoch) {
      for (const Block* other : epochs[epoch]) {
        const int meeting = std::max(other->first, block->first);
        if (meeting / epoch_steps == epoch && meeting <= std::min(other->last, block->last)) {
          rivals.push_back(other);
        }
      }
      epochs[epoch].push_back(block);
    }
    std::ranges::sort(rivals, {}, &Block::offset);
    int64_t top = 0;
    int64_t tightest = INT64_MAX;
    for (const Block* rival : rivals) {
      const int64_t gap = rival->offset - top;
      if (gap >= block->bytes && gap < tightest) {
        tightest = gap;
        block->offset = top;
      }
      top = std::max(top, rival->offset + rival->bytes);
    }
    if (tightest == INT64_MAX) block->offset = top;
    size = std::max(size, checked_add(block->offset, block->bytes));
  }
  return size;
}

// Largest first. While that misses the lower bound, the blocks that stick out go earlier.
int64_t place_by_size(Blocks& blocks) {
  const int64_t bound = most_live(blocks, bytes_of);
  const int64_t enough = bound / 100;
  const int steps = step_count(blocks);
  std::vector<double> priority(blocks.size());
  std::vector<Block*> order(blocks.size());
  for (size_t i = 0; i < blocks.size(); ++i) {
    priority[i] = static_cast<double>(blocks[i].bytes);
    order[i] = &blocks[i];
  }
  Blocks best;
  int64_t least = INT64_MAX;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    std::ranges::sort(order, {},
                      [&](Block* b) { return std::pair(-priority[b - blocks.data()], b); });
    const int64_t size = place_in_order(order, steps);
    if (size - bound <= enough) return size;
    if (size < least) std::tie(least, best) = std::tie(size, blocks);
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (blocks[i].offset + blocks[i].bytes - bound > enough) priority[i] *= 2.5;
    }
  }
  blocks = std::move(best);
  return least;
}

// As an allocator would, step by step: each block takes the smallest hole that holds it.
int64_t place_by_time(Blocks& blocks) {
  std::vector<std::tuple<int, bool, Block*>> events;  // the step, and whether the block ends there
  for (Block& block : blocks) {
    events.emplace_back(block.first, false, &block);
    events.emplace_back(block.last, true, &block);
  }
  std::ranges::sort(events);
  std::map<int64_t, int64_t> holes;
  std::set<std::pair<int64_t, int64_t>> holes_by_size;
  const auto open = [&](int64_t offset, int64_t bytes) {
    holes.emplace(offset, bytes);
    holes_by_size.emplace(bytes, offset);
  };
  const auto close = [&](int64_t offset) {
    const int64_t bytes = holes.extract(offset).mapped();
    holes_by_size.erase({bytes, offset});
    return bytes;
  };
  open(0, INT64_MAX);
  int64_t size = 0;
  for (const auto& [step, ends, block] : events) {
    if (block->bytes == 0) continue;
    if (!ends) {
      const auto hole = holes_by_size.lower_bound({block->bytes, 0});
      require(hole != holes_by_size.end(), "a size overflows 64 bits");
      block->offset = hole->second;
      const int64_t rest = close(block->offset) - block->bytes;
      if (rest > 0) open(block->offset + block->bytes, rest);
      size = std::max(size, block->offset + block->bytes);
      continue;
    }
    int64_t begin = block->offset;
    int64_t end = begin + block->bytes;
    if (holes.contains(end)) end += close(end);
    if (auto below = holes.lower_bound(begin); below != holes.begin()) {
      if (--below; below->first + below->second == begin) begin -= close(below->first);
    }
    open(begin, end - begin);
  }
  return size;
}

}  // namespace

size_t plan_arena(std::span<Buffer> buffers, bool on_device, size_t margin) {
  Blocks blocks;
  std::vector<int> block_of(buffers.size(), -1);
  for (size_t i = 0; i < buffers.size(); ++i) {
    Buffer& buffer = buffers[i];
    if (!is_planned(buffer, on_device)) continue;
    buffer.reserved = std::max(buffer.reserved, buffer.bytes());
    const int64_t bytes = padded(buffer.reserved + buffer.slack() + 2 * margin, kAlignment);
    const auto donor = std::ranges::find_if(buffer.donors, [&](int other) {
      const int block = block_of[other];
      return block >= 0 && blocks[block].last == buffer.first &&
             buffers[other].last == buffer.first && buffers[other].bytes() == buffer.bytes() &&
             buffers[other].slack() == buffer.slack();
    });
    buffer.in_place_of = donor != buffer.donors.end() ? *donor : -1;
    if (buffer.in_place_of >= 0) {
      Block& block = blocks[block_of[i] = block_of[*donor]];
      block.bytes = std::max(block.bytes, bytes);
      block.last = buffer.last;
    } else {
      block_of[i] = static_cast<int>(blocks.size());
      blocks.push_back({bytes, buffer.first, buffer.last});
    }
  }
  const bool crowded = most_live(blocks, [](const Block&) { return int64_t{1}; }) > kMostRivals;
  const int64_t size = crowded ? place_by_time(blocks) : place_by_size(blocks);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (block_of[i] >= 0) buffers[i].offset = blocks[block_of[i]].offset + margin;
  }
  return size;
}

size_t most_live_bytes(std::span<const Buffer> buffers, bool on_device, size_t alignment) {
  Blocks blocks;
  for (const Buffer& buffer : buffers) {
    if (!is_planned(buffer, on_device)) continue;
    // At its first step, a buffer computed in place is counted as the one that it replaces.
    const int first = buffer.first + (buffer.in_place_of >= 0 ? 1 : 0);
    if (first <= buffer.last)
      blocks.push_back({padded(buffer.bytes() + (alignment > 1 ? buffer.slack() : 0), alignment),
                        first, buffer.last});
  }
  return most_live(blocks, bytes_of);
}

}  // namespace graphkiln
