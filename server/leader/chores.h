#ifndef PARAMD_SERVER_LEADER_CHORES_H_
#define PARAMD_SERVER_LEADER_CHORES_H_

#include <atomic>
#include <cstdint>

#include "server/leader/backups.h"
#include "server/leader/catalog_service.h"
#include "server/leader/saves.h"

namespace paramd {

// What the leader does without being asked. Each chore wants a thread of its own, so that none
// holds up another, and returns once the leader is `halted`.
class Chores {
 public:
  Chores(const NodeOptions& options, Shard& shard, CatalogService& catalog_service, Saves& saves,
         Backups& backups, const Notification& halted)
      : options_(options),
        shard_(shard),
        catalog_service_(catalog_service),
        saves_(saves),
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
  CatalogService& catalog_service_;
  Saves& saves_;
  Backups& backups_;
  const Notification& halted_;
  std::atomic<uint64_t> snapshot_failures_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_CHORES_H_
