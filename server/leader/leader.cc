#include "server/leader/leader.h"

namespace paramd {

Leader::Leader(const NodeOptions& options, Shard& shard, PeerClients& peers, Pool* pool,
               const Notification& halted)
    : coordinator_(options, shard.core().ledger.file(), peers),
      catalog_(options, shard, coordinator_),
      backups_(shard, coordinator_),
      snapshots_(options, coordinator_, backups_),
      saves_(options, coordinator_, snapshots_, backups_),
      restores_(coordinator_, snapshots_),
      chores_(options, shard, catalog_, saves_, backups_, halted) {
  if (pool != nullptr) resizer_.emplace(*pool, shard, coordinator_, snapshots_, halted);
  for (const auto chore :
       {&Chores::SavePeriodically, &Chores::BackUpWhenDue, &Chores::DropLapsedDrafts})
    threads_.emplace_back([this, chore] { (chores_.*chore)(); });
}

}  // namespace paramd
