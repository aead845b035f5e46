#include "base/system/cgroup.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

namespace graphkiln {
namespace {

namespace fs = std::filesystem;

// `files` lie below /sys/fs/cgroup.
int64_t cores_with(const std::string& groups, const std::map<std::string, std::string>& files) {
  const fs::path root = fs::temp_directory_path() / ("cgroup-" + std::to_string(getpid()));
  const auto write = [](const fs::path& path, const std::string& text) {
    fs::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  };
  write(root / "proc/self/cgroup", groups);
  for (const auto& [name, text] : files) write(root / "sys/fs/cgroup" / name, text);
  const int64_t cores = cgroup_cores(root);
  fs::remove_all(root);
  return cores;
}

TEST(Cgroup, TheTightestAncestorCounts) {
  const std::map<std::string, std::string> files{{"cpu.max", "800000 100000"},
                                                 {"pods/cpu.max", "250000 100000"},
                                                 {"pods/a:b/cpu.max", "max 100000"},
                                                 {"pods/a:b/job/cpu.max", "400000 100000"},
                                                 {"pods/other/cpu.max", "1000 100000"}};
  EXPECT_EQ(cores_with("0::/", files), 8);
  EXPECT_EQ(cores_with("0::/pods/a:b/job", files), 3);
  EXPECT_EQ(cores_with("0::/pods/other", files), 1);
}

TEST(Cgroup, VersionOneGoesByItsCpuController) {
  const std::map<std::string, std::string> files{
      {"cpu/cpu.cfs_quota_us", "-1"},       {"cpu/cpu.cfs_period_us", "100000"},
      {"cpu/a/cpu.cfs_quota_us", "100000"}, {"cpu/a/cpu.cfs_period_us", "50000"},
      {"cpu/b/cpu.cfs_quota_us", "1000"},   {"cpu/b/cpu.cfs_period_us", "100000"}};
  EXPECT_EQ(cores_with("3:cpuset:/b\n2:cpu,cpuacct:/a/job\n0::/b", files), 2);
  EXPECT_EQ(cores_with("2:cpu:/", files), INT64_MAX);
}

TEST(Cgroup, AContainerMayHaveItsOwnGroupAsTheMount) {
  EXPECT_EQ(cores_with("0::/docker/1f", {{"cpu.max", "200000 100000"}}), 2);
}

TEST(Cgroup, WhatCannotBeReadIsNoQuota) {
  EXPECT_EQ(cores_with("", {}), INT64_MAX);
  EXPECT_EQ(cores_with("0::job", {{"cpu.max", "100000 0"}}), INT64_MAX);
}

}  // namespace
}  // namespace graphkiln
