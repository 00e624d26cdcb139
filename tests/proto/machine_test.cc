#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "proto/base/machine.h"
#include "tests/support/matchers.h"

namespace paramd::testing {
namespace {

namespace fs = std::filesystem;

// Makes a root with this /proc/self/cgroup, and with these files under /sys/fs/cgroup.
fs::path Root(const std::string& groups, std::map<std::string, std::string> files) {
  const fs::path root = fs::path(::testing::TempDir()) / "root";
  fs::remove_all(root);
  files["../../../proc/self/cgroup"] = groups;
  for (const auto& [name, text] : files) {
    const fs::path file = (root / "sys/fs/cgroup" / name).lexically_normal();
    fs::create_directories(file.parent_path());
    std::ofstream(file) << text << "\n";
  }
  return root;
}

TEST(Machine, TheLowestLimitOfAnyGroupAboveTheProcessCounts) {
  EXPECT_EQ(UsableMemory(Root("0::/a/b", {{"a/memory.max", "3000"}, {"a/b/memory.max", "max"}})),
            3000);
  EXPECT_EQ(UsableMemory(Root("0::/a", {{"a/memory.max", "3000"}, {"a/memory.high", "2000"}})),
            2000);
  EXPECT_EQ(UsableCores(Root("0::/a/b", {{"a/cpu.max", "50000 100000"}})), 1);
}

TEST(Machine, SeesVersion1InsideAndOutsideAContainer) {
  const std::string groups = "5:memory:/jobs/7\n3:cpu,cpuacct:/jobs/7";
  EXPECT_EQ(UsableMemory(Root(groups, {{"memory/jobs/7/memory.limit_in_bytes", "5000"}})), 5000);
  EXPECT_EQ(UsableMemory(Root(groups, {{"memory/memory.limit_in_bytes", "6000"}})), 6000);
  EXPECT_EQ(UsableCores(Root(groups, {{"cpu/jobs/7/cpu.cfs_quota_us", "100000"},
                                      {"cpu/jobs/7/cpu.cfs_period_us", "100000"}})),
            1);
}

TEST(Machine, GroupsWithoutALimitLeaveTheWholeMachine) {
  const uint64_t memory = UsableMemory(Root("", {}));
  const int cores = UsableCores(Root("", {}));
  const fs::path root =
      Root("0::/\n1:cpu:/\n2:memory:/", {{"cpu.max", "max 100000"},
                                         {"cpu/cpu.cfs_quota_us", "-1"},
                                         {"memory/memory.limit_in_bytes", "9223372036854771712"}});
  EXPECT_EQ(UsableMemory(root), memory);
  EXPECT_EQ(UsableCores(root), cores);
}

}  // namespace
}  // namespace paramd::testing
