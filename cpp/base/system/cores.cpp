#include "base/system/cores.h"

#include <algorithm>
#include <fstream>
#include <set>
#include <thread>

#include "base/system/thread_pool.h"

namespace graphkiln {
namespace {

// Version 2 has one file, in which "max" means no quota. Version 1 has two, and says -1.
int64_t cores_of(const std::string& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : INT64_MAX;
}

cpu_set_t allowed_cpus() {
  cpu_set_t allowed{};
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return allowed;
  // The machine has more CPUs than the set holds.
  for (unsigned cpu = 0; cpu < std::thread::hardware_concurrency(); ++cpu) CPU_SET(cpu, &allowed);
  return allowed;
}

int within_quota(int64_t count) {
  return static_cast<int>(std::clamp<int64_t>(count, 1, cgroup_cores()));
}

constinit Topology topology;

}  // namespace

int available_cores() {
  return std::min(within_quota(topology.count_cores(allowed_cpus())), kMaxThreads);
}

int available_cpus() {
  const cpu_set_t allowed = allowed_cpus();
  return within_quota(CPU_COUNT(&allowed));
}

int Topology::count_cores(const cpu_set_t& cpus) {
  std::set<int> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &cpus)) continue;
    if (cores_[cpu] == 0) {
      // The list, such as "2,66" or "4-5", is in order, so its first CPU stands for the core.
      std::ifstream siblings(std::string(root_) + "/sys/devices/system/cpu/cpu" +
                             std::to_string(cpu) + "/topology/thread_siblings_list");
      int first = 0;
      cores_[cpu] = 1 + (siblings >> first ? first : cpu);
    }
    cores.insert(cores_[cpu]);
  }
  return static_cast<int>(cores.size());
}

int64_t cgroup_cores(const std::string& root) {
  int64_t cores = INT64_MAX;
  std::ifstream groups(root + "/proc/self/cgroup");
  // A line is "number:controllers:path". That of version 2 names no controller.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    const bool is_unified = controllers.empty();
    if (!is_unified && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (is_unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // A container may be told its group's whole path, and yet have that group as the mount.
    cores = std::min(cores, cores_of(mount));
    for (; path.size() > 1 && path[0] == '/'; path.resize(path.rfind('/')))
      cores = std::min(cores, cores_of(mount + path));
  }
  return cores;
}

}  // namespace graphkiln
