#pragma once

#include <sched.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

namespace graphkiln {

// The physical cores that this thread may use, by affinity and cgroup quota: the default `threads`.
int available_cores();
// The same in logical CPUs, of which a core may have several.
int available_cpus();

// In what follows, /proc and /sys are looked for in the folder `root`.

// The tightest CPU quota of this process's cgroup and its ancestors, in cores rounded up, or
// INT64_MAX if there is none.
int64_t cgroup_cores(const std::string& root = "");

// Which CPUs share a core. It reads about each CPU once, when first asked.
class Topology {
 public:
  explicit constexpr Topology(const char* root = "") : root_(root) {}

  // A CPU of which the system says nothing counts as a core.
  int count_cores(const cpu_set_t& cpus);

 private:
  const char* root_;
  std::array<std::atomic<int>, CPU_SETSIZE> cores_{};  // numbered from 1; 0 is not yet read
};

}  // namespace graphkiln
