#include "base/system/file.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "base/system/crc32.h"
#include "base/system/thread_pool.h"
#include "base/tensor/shape.h"

namespace graphkiln {
namespace {

// A piece is still in the core's own cache when its checksum is taken.
constexpr size_t kPiece = size_t{256} << 10;

struct Descriptor {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit Descriptor(const std::string& path)
      : number(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }

  struct stat status() const {
    struct stat result = {};
    fstat(number, &result);
    return result;
  }

  int number;
};

[[noreturn]] void refuse(const std::string& path, int code) {
  fail("cannot read ", quote(path), ": ", std::generic_category().message(code));
}

[[noreturn]] void refuse_changed(const std::string& path) {
  fail(quote(path), " has been changed since it was opened; load it again");
}

bool same_file(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

bool same_version(const struct stat& a, const struct stat& b) {
  return a.st_size == b.st_size && a.st_mtim.tv_sec == b.st_mtim.tv_sec &&
         a.st_mtim.tv_nsec == b.st_mtim.tv_nsec;
}

// Where a file has shrunk, this stops short. Reading its mapping directly would raise SIGBUS.
ssize_t read_mapping(const char* from, char* to, size_t length) {
  const iovec source{const_cast<char*>(from), length};
  const iovec target{to, length};
  const ssize_t count = process_vm_readv(getpid(), &target, 1, &source, 1, 0);
  return count < 0 && errno == EFAULT ? 0 : count;
}

}  // namespace

File::File(std::string path, Access access) : path_(std::move(path)), access_(access) {
  if (path_.find('\0') != std::string::npos) refuse(path_, ENOENT);
  const Descriptor file(path_);
  if (file.number < 0) refuse(path_, errno);
  status_ = file.status();
  if (S_ISDIR(status_.st_mode)) refuse(path_, EISDIR);
  require(S_ISREG(status_.st_mode), "cannot read ", quote(path_), ": it is not a regular file");
  contents_ = map_file(file.number, status_.st_size);
  if (std::cmp_not_equal(size(), status_.st_size)) refuse(path_, errno);
  if (access == Access::Borrow) guard_.emplace(contents_.view);
}

Bytes File::view(size_t offset, size_t length) const {
  require(offset <= size() && length <= size() - offset, "it is truncated");
  return {contents_.view.substr(offset, length), contents_.owner};
}

uint32_t File::copy(size_t offset, size_t length, char* to) const {
  const std::string_view range = view(offset, length).view;
  if (!is_on_disk()) {
    if (to != nullptr) std::ranges::copy(range, to);
    return crc32(range);
  }
  const Descriptor file(path_);
  const bool is_named = same_file(file.status(), status_);
  std::vector<uint32_t> checksums((length + kPiece - 1) / kPiece);
  std::vector<std::string> scratch(to == nullptr ? run_context().threads : 0);
  const auto work = static_cast<int64_t>(length / 8);
  parallel_for(std::ssize(checksums), work, [&](int64_t index, int thread) {
    const std::string_view piece = range.substr(index * kPiece, kPiece);
    if (to == nullptr) scratch[thread].resize(piece.size());
    char* const target = to != nullptr ? to + index * kPiece : scratch[thread].data();
    for (size_t done = 0; done < piece.size();) {
      const char* const from = piece.data() + done;
      const size_t rest = piece.size() - done;
      const ssize_t count =
          is_named ? pread(file.number, target + done, rest, from - contents_.view.data())
                   : read_mapping(from, target + done, rest);
      if (count == 0) refuse_changed(path_);
      if (count < 0 && errno != EINTR) refuse(path_, errno);
      done += std::max<ssize_t>(count, 0);
    }
    if (!is_named) release_pages(contents_.owner, piece.data(), piece.size());
    checksums[index] = crc32({target, piece.size()});
  });
  // Until there is a checksum to go by, only the time tells that a writer has been at work.
  if (is_named && !checksums_.contains({offset, length}) && !same_version(file.status(), status_))
    refuse_changed(path_);
  uint32_t checksum = 0;
  for (size_t i = 0; i < checksums.size(); ++i)
    checksum = join_crc32(checksum, checksums[i], std::min(kPiece, length - i * kPiece));
  return checksum;
}

Bytes File::read(size_t offset, size_t length) const {
  Bytes range = view(offset, length);
  if (!is_on_disk()) return range;
  const std::shared_ptr<void> memory = reserve_pages(length);
  copy(offset, length, static_cast<char*>(memory.get()));
  return {{static_cast<char*>(memory.get()), length}, memory};
}

Bytes File::weights(size_t offset, size_t length) {
  Bytes range = view(offset, length);
  auto known = checksums_.find({offset, length});
  require(known != checksums_.end() || !is_listed_, "it is damaged: the tensor at byte ", offset,
          " has no checksum");
  if (access_ != Access::Copy) return range;
  const std::shared_ptr<void> memory = allocate_weights(length);
  const uint32_t checksum = copy(offset, length, static_cast<char*>(memory.get()));
  if (known == checksums_.end()) known = checksums_.try_emplace({offset, length}, checksum).first;
  compare(offset, known->second, checksum);
  return {{static_cast<char*>(memory.get()), length}, memory};
}

void File::compare(size_t offset, Checksum& expected, uint32_t actual) const {
  if (actual != expected.value && expected.has_matched) refuse_changed(path_);
  require(actual == expected.value, "it is damaged: the tensor at byte ", offset,
          " does not match its checksum");
  expected.has_matched = true;
}

void File::expect(const std::map<std::pair<size_t, size_t>, uint32_t>& checksums) {
  for (const auto& [range, checksum] : checksums) checksums_.try_emplace(range, checksum);
  is_listed_ = true;
}

void File::check_version() const {
  if (!is_on_disk()) return;
  if (guard_ && guard_->has_lost_pages()) refuse_changed(path_);
  const struct stat now = Descriptor(path_).status();
  if (same_file(now, status_) && !same_version(now, status_)) refuse_changed(path_);
}

void File::check_weights() {
  for (auto& [range, expected] : checksums_) {
    const auto [offset, length] = range;
    if (!expected.has_matched) compare(offset, expected, copy(offset, length, nullptr));
  }
}

}  // namespace graphkiln
