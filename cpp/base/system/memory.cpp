#include "base/system/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/system/budget.h"
#include "base/tensor/shape.h"

namespace graphkiln {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSlab = size_t{64} << 20;
constexpr size_t kLargestBlock = size_t{1} << 46;

[[noreturn]] void out_of_memory(size_t bytes) {
  raise(Fault::Resource, cat("cannot allocate ", bytes, " bytes of memory"));
}

struct UnmapFile {
  size_t bytes;
  void operator()(void* start) const { munmap(start, bytes); }
};

std::shared_ptr<void> from_malloc(size_t bytes) {
  // Aligning by hand lets malloc reuse its freed blocks, which aligned_alloc often cannot.
  size_t space = bytes + kAlignment;
  void* block = bytes < kLargestBlock ? std::malloc(space) : nullptr;
  if (block == nullptr) out_of_memory(bytes);
  std::shared_ptr<void> owner(block, std::free);
  return {owner, std::align(kAlignment, bytes, block, space)};
}

std::shared_ptr<void> from_system(size_t bytes) {
  if (bytes < kHugePage / 8 || bytes >= kLargestBlock) return from_malloc(bytes);
  const size_t mapped = bytes + kHugePage;
  void* block = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) out_of_memory(bytes);
  std::shared_ptr<void> owner(block, [mapped](void* start) { munmap(start, mapped); });
  size_t space = mapped;
  std::align(kHugePage, bytes, block, space);
#ifdef MADV_HUGEPAGE
  madvise(block, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return {owner, block};
}

std::shared_ptr<void> from_slab(size_t bytes) {
  thread_local std::weak_ptr<void> current;
  thread_local size_t used = 0;
  const size_t page = getpagesize();
  if (bytes < 4 * page || bytes > kSlab / 4) return from_system(bytes);
  bytes = (bytes + page - 1) / page * page;
  std::shared_ptr<void> slab = current.lock();
  if (!slab || used + bytes > kSlab) {
    current = slab = from_system(kSlab);
    used = 0;
  }
  void* const start = static_cast<char*>(slab.get()) + std::exchange(used, used + bytes);
  return {start, [slab, bytes](void* piece) { madvise(piece, bytes, MADV_DONTNEED); }};
}

}  // namespace

std::shared_ptr<void> allocate(size_t bytes) { return Budget::charge(bytes, from_malloc); }
std::shared_ptr<void> allocate_pages(size_t bytes) { return Budget::charge(bytes, from_system); }
std::shared_ptr<void> allocate_weights(size_t bytes) { return Budget::charge(bytes, from_slab); }

std::shared_ptr<void> reserve_pages(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  void* const start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) out_of_memory(bytes);
  madvise(start, bytes, MADV_NOHUGEPAGE);
  return {start, [bytes](void* pages) { munmap(pages, bytes); }};
}

Bytes map_file(int descriptor, size_t bytes) {
  void* const start = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (start == MAP_FAILED) return {};
  return {{static_cast<const char*>(start), bytes}, {start, UnmapFile{bytes}}};
}

bool is_mapped_file(const std::shared_ptr<void>& owner) {
  return std::get_deleter<UnmapFile>(owner) != nullptr;
}

std::shared_ptr<void> copy_weights(const Bytes& bytes) {
  constexpr size_t piece_bytes = size_t{4} << 20;
  std::shared_ptr<void> copy = allocate_weights(bytes.view.size());
  for (size_t done = 0; done < bytes.view.size(); done += piece_bytes) {
    const std::string_view piece = bytes.view.substr(done, piece_bytes);
    std::memcpy(static_cast<char*>(copy.get()) + done, piece.data(), piece.size());
    release_pages(bytes.owner, piece.data(), piece.size());
  }
  return copy;
}

void release_pages(const std::shared_ptr<void>& owner, const void* start, size_t bytes) {
  if (!is_mapped_file(owner)) return;
  const size_t lead = reinterpret_cast<uintptr_t>(start) % getpagesize();
  madvise(const_cast<char*>(static_cast<const char*>(start)) - lead, lead + bytes, MADV_DONTNEED);
}

}  // namespace graphkiln
