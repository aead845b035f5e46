#include "base/system/cores.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <vector>

namespace graphkiln {
namespace {

namespace fs = std::filesystem;

fs::path fake_root() { return fs::temp_directory_path() / ("cores-" + std::to_string(getpid())); }

void write(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << text << '\n';
}

// `files` lie below /sys/fs/cgroup.
int64_t cores_with(const std::string& groups, const std::map<std::string, std::string>& files) {
  const fs::path root = fake_root();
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

// `siblings` has a list for each CPU of the machine.
int cores_among(const std::vector<int>& allowed, const std::vector<std::string>& siblings) {
  const fs::path root = fake_root();
  for (size_t cpu = 0; cpu < siblings.size(); ++cpu) {
    const fs::path folder = root / "sys/devices/system/cpu" / ("cpu" + std::to_string(cpu));
    write(folder / "topology/thread_siblings_list", siblings[cpu]);
  }
  cpu_set_t cpus{};
  for (const int cpu : allowed) CPU_SET(cpu, &cpus);
  Topology topology(root.c_str());
  const int cores = topology.count_cores(cpus);
  fs::remove_all(root);
  EXPECT_EQ(topology.count_cores(cpus), cores) << "it reads the files only once";
  return cores;
}

TEST(Topology, SiblingsAreOneCoreHoweverTheyAreNumbered) {
  EXPECT_EQ(cores_among({0, 1, 2, 3}, {"0,2", "1,3", "0,2", "1,3"}), 2);
  EXPECT_EQ(cores_among({0, 1, 2, 3}, {"0-3", "0-3", "0-3", "0-3"}), 1);
  EXPECT_EQ(cores_among({0, 1, 2, 3}, {"0-1", "0-1", "2", "3"}), 3);
}

TEST(Topology, OnlyAllowedCpusCount) {
  const std::vector<std::string> siblings{"0,2", "1,3", "0,2", "1,3"};
  EXPECT_EQ(cores_among({0, 2}, siblings), 1);
  EXPECT_EQ(cores_among({2, 3}, siblings), 2);
}

TEST(Topology, WhatCannotBeReadIsACoreOfItsOwn) {
  EXPECT_EQ(cores_among({0, 1, 2, 1000}, {"", "x"}), 4);
}

}  // namespace
}  // namespace graphkiln
