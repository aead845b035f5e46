#include "runtime/planner.h"

#include <algorithm>

#include "base/memory.h"

namespace graphkiln {
namespace {

// Memory that a chain of in-place buffers holds in turn.
struct Block {
  int64_t bytes;
  int first, last;
  int64_t offset = 0;
};

// Largest first, each into the tightest gap among the blocks that live at the same time.
int64_t place(std::vector<Block>& blocks) {
  constexpr int epoch_steps = 16;
  std::vector<Block*> order;
  int last_step = 0;
  for (Block& block : blocks) {
    order.push_back(&block);
    last_step = std::max(last_step, block.last);
  }
  std::ranges::sort(order, {}, [](Block* block) { return std::pair(-block->bytes, block); });
  // Placed blocks are filed by epoch, so that a search sees only its neighbours in time.
  std::vector<std::vector<const Block*>> epochs(last_step / epoch_steps + 1);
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

}  // namespace

size_t plan_arena(std::span<Buffer> buffers, bool on_device) {
  std::vector<Block> blocks;
  std::vector<int> block_of(buffers.size(), -1);
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    if (buffer.home != Buffer::Home::Arena || buffer.on_device != on_device || buffer.first < 0)
      continue;
    const int64_t bytes =
        checked_add(static_cast<int64_t>(buffer.bytes()), kAlignment - 1) & -int64_t{kAlignment};
    const auto donor = std::ranges::find_if(buffer.donors, [&](int other) {
      const int block = block_of[other];
      return block >= 0 && blocks[block].last == buffer.first && blocks[block].bytes == bytes;
    });
    if (donor != buffer.donors.end()) {
      block_of[i] = block_of[*donor];
      blocks[block_of[i]].last = buffer.last;
    } else {
      block_of[i] = static_cast<int>(blocks.size());
      blocks.push_back({bytes, buffer.first, buffer.last});
    }
  }
  const int64_t size = place(blocks);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (block_of[i] >= 0) buffers[i].offset = blocks[block_of[i]].offset;
  }
  return size;
}

}  // namespace graphkiln
