#include "base/system/cgroup.h"

#include <algorithm>
#include <fstream>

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

}  // namespace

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
