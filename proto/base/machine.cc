#include "proto/base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_split.h"
#include "proto/base/environment.h"
#include "proto/base/text.h"

namespace paramd {
namespace {

using std::filesystem::path;

// Empty if there is no such file.
std::vector<std::string> Split(const path& file, char separator) {
  return absl::StrSplit(ReadTextFile(file).value_or(""), separator, absl::SkipEmpty());
}

// The directories of the process's group and of those above it, for one controller. In a container
// the deeper ones may not exist, because its own group is mounted as the root.
std::vector<path> Groups(const path& root, std::string_view controller) {
  std::vector<path> directories;
  for (const std::string& line : Split(root / "proc/self/cgroup", '\n')) {
    // ID:CONTROLLERS:PATH. Version 2 lists no controllers, and has one hierarchy for all.
    const std::vector<std::string_view> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string_view> listed = absl::StrSplit(fields[1], ',');
    if (!fields[1].empty() && std::ranges::count(listed, controller) == 0) continue;
    directories.push_back(root / "sys/fs/cgroup" / (fields[1].empty() ? "" : controller));
    for (const path& name : path(fields[2]).relative_path())
      directories.push_back(directories.back() / name);
  }
  return directories;
}

// One of a file's numbers. A missing file, "max" and -1 all mean that there is no limit.
double Limit(const path& file, size_t index = 0) {
  const std::vector<std::string> words = Split(file, ' ');
  const absl::StatusOr<uint64_t> number = ParseWhole(index < words.size() ? words[index] : "");
  return number.ok() ? static_cast<double>(*number) : INFINITY;
}

}  // namespace

uint64_t UsableMemory(const path& root) {
  auto bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES) * getpagesize());
  for (const path& group : Groups(root, "memory")) {
    // Past memory.high a process is not killed, but it is throttled almost to a halt.
    for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"})
      bytes = std::min(bytes, Limit(group / file));
  }
  return static_cast<uint64_t>(bytes);
}

int UsableCores(const path& root) {
  cpu_set_t allowed;
  double cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  const auto apply_quota = [&](double micros, double period) {
    if (std::isfinite(micros) && period > 0) cores = std::min(cores, std::ceil(micros / period));
  };
  for (const path& group : Groups(root, "cpu")) {
    apply_quota(Limit(group / "cpu.max"), Limit(group / "cpu.max", 1));
    apply_quota(Limit(group / "cpu.cfs_quota_us"), Limit(group / "cpu.cfs_period_us"));
  }
  return std::max(static_cast<int>(cores), 1);
}

int WorkerThreads() {
  // A seed must give the same run on every machine.
  if (Environment::Simulated() != nullptr) return 2;
  // More than eight are bound by memory.
  static const int kThreads = std::min(UsableCores(), 8);
  return kThreads;
}

}  // namespace paramd
