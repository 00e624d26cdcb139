#ifndef PARAMD_TESTS_SIMULATION_DISK_H_
#define PARAMD_TESTS_SIMULATION_DISK_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/storage/file_system.h"
#include "tests/simulation/scheduler.h"
#include "tests/support/fake_file_system.h"

namespace paramd::sim {

// A machine's disk. Each call takes a moment, so a process can die between any two.
class SimulatedDisk final : public FileSystem {
 public:
  enum class Fault : uint8_t { kNone, kHung, kFull, kReadOnly, kBroken };

  explicit SimulatedDisk(Scheduler& scheduler) : scheduler_(scheduler) {}

  // From now on, the calls on the paths under `mount` go wrong so. It replaces any earlier fault.
  void SetFault(Fault fault, std::string mount = "/");
  Fault fault() const { return fault_; }
  const std::string& mount() const { return mount_; }
  // How long a sync takes at most.
  void set_sync_time(absl::Duration most) { sync_time_ = most; }

  // Drops what has not been synced. No process may be using the disk.
  void LosePower();

  absl::StatusOr<std::unique_ptr<Source>> OpenToRead(const Path& path) override;
  absl::StatusOr<std::unique_ptr<WritableFile>> OpenToWrite(const Path& path) override;
  absl::Status Rename(const Path& from, const Path& to) override;
  absl::Status Remove(const Path& path) override;
  absl::Status MakeDirectory(const Path& path) override;
  absl::Status SyncDirectory(const Path& path) override;
  absl::StatusOr<std::vector<std::string>> List(const Path& path) override;
  absl::StatusOr<bool> Exists(const Path& path) override;
  absl::StatusOr<uint64_t> FreeBytes(const Path& path) override;

 private:
  enum class Access : uint8_t { kRead, kChange, kGrow, kSync };
  class File;

  // Waits as long as the call takes, and fails it as the fault demands.
  absl::Status Serve(Access access, const Path& path);
  Fault FaultAt(const Path& path) const;

  Scheduler& scheduler_;
  testing::FakeFileSystem files_;
  Fault fault_ = Fault::kNone;
  std::string mount_;
  absl::Duration sync_time_ = absl::Milliseconds(5);
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_DISK_H_
