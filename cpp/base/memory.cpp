#include "base/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <system_error>

#include "base/budget.h"
#include "base/error.h"
#include "base/shape.h"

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
  static const size_t page = sysconf(_SC_PAGESIZE);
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

Bytes map_file(const std::string& path) {
  const auto refuse = [&](int code) {
    fail("cannot read ", quote(path), ": ", std::generic_category().message(code));
  };
  if (path.find('\0') != std::string::npos) refuse(ENOENT);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) refuse(errno);
  struct stat status = {};
  const bool regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  const size_t bytes = regular ? status.st_size : 0;
  void* start = bytes > 0 ? mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0) : nullptr;
  const int code = errno;
  close(file);
  if (S_ISDIR(status.st_mode)) refuse(EISDIR);
  require(regular, "cannot read ", quote(path), ": it is not a regular file");
  if (start == MAP_FAILED) refuse(code);
  if (start == nullptr) return {};
  return {{static_cast<const char*>(start), bytes}, {start, UnmapFile{bytes}}};
}

void release_pages(const std::shared_ptr<void>& owner, const void* start, size_t bytes) {
  if (std::get_deleter<UnmapFile>(owner) == nullptr) return;
  const size_t lead = reinterpret_cast<uintptr_t>(start) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<char*>(static_cast<const char*>(start)) - lead, lead + bytes, MADV_DONTNEED);
}

}  // namespace graphkiln
