#include "runtime/bind/plan_cache.h"

#include <algorithm>

#include "runtime/backend.h"

namespace graphkiln {
namespace {

constexpr size_t kMostKept = 16, kMostMisses = 32;

bool fits(const Segment& segment, std::span<const Slot> slots) {
  return std::ranges::all_of(
      segment.guards, [&](const Segment::Guard& guard) { return guard.admits(slots[guard.slot]); });
}

}  // namespace

PlanCache::PlanCache(const Schedule& schedule, const Backend& backend, size_t margin)
    : schedule_(schedule),
      backend_(backend),
      margin_(margin),
      grows_(std::ranges::any_of(schedule.entries, &Schedule::Entry::in_place)) {}

// Whether these shapes have been missed twice of late, and so deserve a segment of their own.
bool PlanCache::recurs(Entry& entry, std::span<const Slot> slots) const {
  size_t hash = 0;
  for (const Segment::Guard& guard : entry.kept[0]->guards) {
    const Tensor& tensor = slots[guard.slot].tensor;
    for (const int64_t size : tensor.shape) hash = hash * 1000003 + size;
    if (!guard.contents || !is_plain(tensor.dtype)) continue;
    hash ^= std::hash<std::string_view>()({static_cast<const char*>(tensor.data), tensor.bytes()});
  }
  if (entry.misses.size() == kMostMisses) entry.misses.erase(entry.misses.begin());
  entry.misses.push_back(hash);
  return !grows_ && std::ranges::count(entry.misses, hash) > 2;
}

PlanCache::Lease PlanCache::borrow(size_t begin, std::span<const Slot> slots) {
  Lease lease{begin};
  const auto suits = [&](const auto& segment) { return fits(*segment, slots); };
  std::unique_lock lock(mutex_);
  Entry& entry = entries_[begin];
  if (const auto found = std::ranges::find_if(entry.kept, suits); found != entry.kept.end()) {
    std::rotate(entry.kept.begin(), found, found + 1);
    lease.shared = entry.kept.front();
    return lease;
  }
  // On a device a new shape means new operators anyway, unless it is only a cache's length.
  const bool keeps = entry.kept.empty() || (backend_.device() != nullptr ? !schedule_.writes_caches
                                                                         : recurs(entry, slots));
  if (!keeps && !entry.rebinders.empty()) {
    lease.own = std::move(entry.rebinders.back());
    entry.rebinders.pop_back();
  }
  lock.unlock();

  if (!keeps) {
    if (!lease.own || !lease.own->follow(slots))
      lease.own = std::make_unique<Rebinder>(schedule_, begin, slots, backend_, margin_);
    return lease;
  }
  lease.shared =
      std::make_shared<const Segment>(Binder::bind(schedule_, begin, slots, backend_, margin_));
  lock.lock();
  auto& kept = entries_[begin].kept;
  if (kept.size() == kMostKept) kept.pop_back();
  kept.insert(kept.begin(), lease.shared);
  return lease;
}

void PlanCache::give_back(Lease lease) {
  if (!lease.own) return;
  const std::scoped_lock lock(mutex_);
  entries_[lease.begin].rebinders.push_back(std::move(lease.own));
}

void PlanCache::clear() {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
}

}  // namespace graphkiln
