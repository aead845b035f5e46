#include "base/system/truncation.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <utility>

namespace graphkiln {

// Ranges are reused but never freed, so that the signal handler needs no lock.
struct TruncationGuard::Range {
  std::atomic<bool> is_taken = true, has_lost_pages = false;
  std::atomic<uintptr_t> start = 0, end = 0;
  Range* next = nullptr;
};

namespace {

using Range = TruncationGuard::Range;

std::atomic<Range*> ranges = nullptr;
struct sigaction displaced = {};
const auto kPageBytes = static_cast<uintptr_t>(getpagesize());

void on_bus_error(int signal, siginfo_t* info, void*) {
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  const bool is_fault = info->si_code > 0;
  for (Range* range = ranges; is_fault && range != nullptr; range = range->next) {
    const uintptr_t end = range->end;
    if (address < range->start || address >= end || range->end != end) continue;
    range->has_lost_pages = true;
    const uintptr_t within = address % kPageBytes;
    if (mmap(static_cast<char*>(info->si_addr) - within, end - address + within, PROT_READ,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED)
      return;
  }
  // Another's fault happens again on return. Should its handler lead back here, the default is
  // next.
  const struct sigaction next = std::exchange(displaced, {});
  sigaction(signal, &next, nullptr);
  if (!is_fault) kill(getpid(), signal);
}

// MPI and Python install handlers of their own at any time.
void install_handler() {
  struct sigaction ours = {};
  struct sigaction before = {};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &ours, &before);
  if (before.sa_sigaction != on_bus_error) displaced = before;
}

Range* take_range() {
  for (Range* range = ranges; range != nullptr; range = range->next) {
    if (!range->is_taken && !range->is_taken.exchange(true)) return range;
  }
  auto* const range = new Range{.next = ranges};
  while (!ranges.compare_exchange_weak(range->next, range)) {
  }
  return range;
}

}  // namespace

TruncationGuard::TruncationGuard(std::string_view mapping) : range_(take_range()) {
  range_->has_lost_pages = false;
  range_->start = reinterpret_cast<uintptr_t>(mapping.data());
  range_->end = range_->start + mapping.size();
  install_handler();
}

TruncationGuard::~TruncationGuard() {
  range_->end = 0;
  range_->is_taken = false;
}

bool TruncationGuard::has_lost_pages() const { return range_->has_lost_pages; }

}  // namespace graphkiln
