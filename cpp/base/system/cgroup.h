#pragma once

#include <cstdint>
#include <string>

namespace graphkiln {

// The tightest CPU quota of this process's cgroup and its ancestors, in cores rounded up, or
// INT64_MAX if there is none. /proc and /sys are looked for in the folder `root`.
int64_t cgroup_cores(const std::string& root = "");

}  // namespace graphkiln
