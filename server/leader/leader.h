#ifndef PARAMD_SERVER_LEADER_LEADER_H_
#define PARAMD_SERVER_LEADER_LEADER_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "proto/base/executor.h"
#include "proto/base/notification.h"
#include "server/leader/attendance.h"
#include "server/leader/backups.h"
#include "server/leader/catalog_service.h"
#include "server/leader/chores.h"
#include "server/leader/coordinator.h"
#include "server/leader/resizer.h"
#include "server/leader/restores.h"
#include "server/leader/saves.h"
#include "server/leader/snapshots.h"
#include "server/membership/pool.h"
#include "server/peers/peer_clients.h"
#include "server/runtime/options.h"
#include "server/shard/shard.h"

namespace paramd {

// All that the primary of shard 0 does beside being a shard. It exists only while the process
// leads, and stores nothing but the ledger: a new leader learns the rest from the shards.
// Thread-safe.
class Leader {
 public:
  // Starts the chores, which end after `halted`. `pool` is null with --peers.
  Leader(const NodeOptions& options, Shard& shard, PeerClients& peers, Pool* pool,
         const Notification& halted);

  // Waits for the chores.
  void Join() { threads_.clear(); }

  Coordinator& coordinator() { return coordinator_; }
  CatalogService& catalog() { return catalog_; }
  Snapshots& snapshots() { return snapshots_; }
  Saves& saves() { return saves_; }
  Restores& restores() { return restores_; }
  Attendance& attendance() { return attendance_; }
  // Null with --peers.
  Resizer* resizer() { return resizer_ ? &*resizer_ : nullptr; }
  // How many automatic snapshots have failed.
  uint64_t snapshot_failures() const { return chores_.snapshot_failures(); }

 private:
  Coordinator coordinator_;
  CatalogService catalog_;
  Backups backups_;
  Snapshots snapshots_;
  Saves saves_;
  Restores restores_;
  Attendance attendance_;
  std::optional<Resizer> resizer_;
  Chores chores_;
  std::vector<Task> threads_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_LEADER_H_
