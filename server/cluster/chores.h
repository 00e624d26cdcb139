#ifndef PARAMD_SERVER_CLUSTER_CHORES_H_
#define PARAMD_SERVER_CLUSTER_CHORES_H_

#include <atomic>
#include <cstdint>

#include "server/cluster/backups.h"
#include "server/cluster/registrar.h"
#include "server/cluster/snapshots.h"

namespace paramd {

// What the leader does without being asked. Each chore wants a thread of its own, so that none
// holds up another, and returns once the leader is `halted`.
class Chores {
 public:
  Chores(const NodeOptions& options, Shard& shard, Registrar& registrar, Snapshots& snapshots,
         Backups& backups, const Notification& halted)
      : options_(options),
        shard_(shard),
        registrar_(registrar),
        snapshots_(snapshots),
        backups_(backups),
        halted_(halted) {}

  void SavePeriodically();
  // After each new snapshot, and again and again while that fails.
  void BackUpWhenDue();
  void DropLapsedDrafts();

  uint64_t snapshot_failures() const { return snapshot_failures_; }

 private:
  // Until the first automatic snapshot of this leader.
  absl::Duration FirstPause() const;

  const NodeOptions& options_;
  Shard& shard_;
  Registrar& registrar_;
  Snapshots& snapshots_;
  Backups& backups_;
  const Notification& halted_;
  std::atomic<uint64_t> snapshot_failures_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CLUSTER_CHORES_H_
