#include "runtime/memory/arena_pool.h"

#include <algorithm>
#include <bit>

#include "base/system/memory.h"
#include "base/system/run_context.h"

namespace graphkiln {
namespace {

// An arena over twice the size needed is dropped after this many runs in a row.
constexpr int kMostOversizedRuns = 64;
constexpr size_t kSmallArena = size_t{1} << 20;
// malloc reuses smaller blocks well enough.
constexpr size_t kLeastSpare = size_t{32} << 10;
constexpr size_t kLeastOnDevice = 256;
constexpr size_t kMostSpareBytes = size_t{64} << 20;

// Eight sizes per doubling, so that a result that grows a little fits the same block.
size_t size_class(size_t bytes) {
  const size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) / step * step;
}

}  // namespace

void Arena::fit(const Segment& segment, const Device* device) {
  needed = std::max(needed, segment.arena_bytes);
  if (!memory || bytes < segment.arena_bytes) {
    // Untouched pages cost nothing, and the slack saves a growing shape from mapping each time.
    const size_t size = segment.arena_bytes + (run_context().budget ? 0 : segment.arena_bytes / 4);
    memory.reset();
    memory = allocate_pages(size);
    bytes = size;
  }
  if (device_bytes < segment.device_arena_bytes) {
    device_memory.reset();
    device_memory = device->allocate(segment.device_arena_bytes);
    device_bytes = segment.device_arena_bytes;
  }
}

Arena ArenaPool::take_arena() {
  const std::scoped_lock lock(mutex_);
  if (arenas_.empty()) return {};
  Arena arena = std::move(arenas_.back());
  arenas_.pop_back();
  return arena;
}

void ArenaPool::return_arena(Arena arena) {
  const bool oversized = arena.bytes > 2 * std::exchange(arena.needed, 0) + kSmallArena;
  arena.oversized_runs = oversized ? arena.oversized_runs + 1 : 0;
  if (arena.oversized_runs == kMostOversizedRuns) return;
  const std::scoped_lock lock(mutex_);
  arenas_.push_back(std::move(arena));
}

std::shared_ptr<void> ArenaPool::allocate_result(size_t bytes) {
  if (bytes < kLeastSpare || run_context().budget) return allocate(bytes);
  if (bytes > kMostSpareBytes) return allocate_pages(bytes);
  Spare spare{size_class(bytes)};
  {
    const std::scoped_lock lock(mutex_);
    auto first = std::ranges::find(spares_, spare.bytes, &Spare::bytes);
    const bool found = first != spares_.end();
    if (found) spare.memory = first->memory;
    // A new block displaces as many idle bytes, so that the pool never raises the peak.
    auto last = first = found ? first : spares_.begin();
    const size_t before = spare_bytes_;
    for (; last != spares_.end() && before - spare_bytes_ < spare.bytes; ++last)
      spare_bytes_ -= last->bytes;
    spares_.erase(first, last);
  }
  if (!spare.memory) spare.memory = allocate_pages(spare.bytes);
  void* const start = spare.memory.get();
  return {start, [pool = weak_from_this(), spare = std::move(spare)](void*) mutable {
            if (const auto alive = pool.lock()) alive->keep(std::move(spare));
          }};
}

void ArenaPool::keep(Spare spare) {
  const std::scoped_lock lock(mutex_);
  if (spare_bytes_ + spare.bytes > kMostSpareBytes) return;
  spare_bytes_ += spare.bytes;
  spares_.push_back(std::move(spare));
}

std::shared_ptr<void> ArenaPool::allocate_on(const Device& device, size_t bytes) {
  Spare spare{size_class(std::max(bytes, kLeastOnDevice))};
  {
    const std::scoped_lock lock(mutex_);
    const auto found = device_spares_.lower_bound({spare.bytes, 0});
    if (found != device_spares_.end() && found->first.first == spare.bytes) {
      spare.memory = std::move(device_spares_.extract(found).mapped());
      device_spare_bytes_ -= spare.bytes;
    }
  }
  if (!spare.memory) spare.memory = device.allocate(spare.bytes);
  void* const start = spare.memory.get();
  return device.owner({start, [pool = weak_from_this(), spare = std::move(spare)](void*) mutable {
                         if (const auto alive = pool.lock())
                           alive->keep_on_device(std::move(spare));
                       }});
}

void ArenaPool::keep_on_device(Spare spare) {
  DeviceSpares dropped;  // after the lock, since freeing waits for the device
  const std::scoped_lock lock(mutex_);
  if (spare.bytes > kMostSpareBytes) return;
  // Sizes that are no longer asked for, as of caches that have grown, must not fill it for good.
  if (device_spare_bytes_ + spare.bytes > kMostSpareBytes) {
    dropped.swap(device_spares_);
    device_spare_bytes_ = 0;
  }
  device_spare_bytes_ += spare.bytes;
  const auto address = reinterpret_cast<uintptr_t>(spare.memory.get());
  device_spares_[{spare.bytes, address}] = std::move(spare.memory);
}

void ArenaPool::trim() {
  DeviceSpares dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(device_spares_);
  device_spare_bytes_ = 0;
  arenas_.clear();
  spares_.clear();
  spare_bytes_ = 0;
}

}  // namespace graphkiln
