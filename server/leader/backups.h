#ifndef PARAMD_SERVER_LEADER_BACKUPS_H_
#define PARAMD_SERVER_LEADER_BACKUPS_H_

#include <atomic>

#include "absl/status/status.h"
#include "server/leader/coordinator.h"
#include "server/shard/shard.h"

namespace paramd {

// The leader's side of backups. They run beside saves and restores, so a backup directory that is
// slow or hangs holds up neither. Each shard reports its own failures as a problem. Thread-safe.
class Backups {
 public:
  Backups(const Shard& shard, Coordinator& coordinator)
      : shard_(shard), coordinator_(coordinator) {}

  // Has every shard copy the snapshots that its backup directory lacks. Once all have, they delete
  // the copies of those that are retired.
  absl::Status Run();
  // Whether the latest run has failed.
  bool failed() const { return failed_; }

 private:
  absl::Status CopyAndDrop();

  const Shard& shard_;
  Coordinator& coordinator_;
  // One run at a time, so that no part is copied twice.
  Mutex mu_;
  std::atomic<bool> failed_ = false;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_BACKUPS_H_
