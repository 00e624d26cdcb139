#ifndef PARAMD_SERVER_RUNTIME_OPTIONS_H_
#define PARAMD_SERVER_RUNTIME_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "proto/net/credentials.h"
#include "proto/storage/file_system.h"
#include "server/store/memory.h"

namespace paramd {

// A job with a quota must leave the others room in the catalog too, and gets this fraction of it
// for its tensors, and again for its named snapshots.
inline constexpr int kCatalogShares = 4;
inline constexpr int kSnapshotsWithinQuota = 32;

struct CutLimits {
  // How long a hold lasts if the leader does not follow it up.
  absl::Duration hold = absl::Seconds(5);
  // How long a cut waits for a trainer that has stopped part way through a push.
  absl::Duration silence = absl::Seconds(2);
  // How long it waits for pushes that keep moving.
  absl::Duration drain = absl::Seconds(60);
};

struct PoolOptions {
  // This process's own, and its machine's name.
  std::string address;
  std::string host;
  // Of a new cluster. With 0, this process forms none.
  uint32_t shards = 0;
  // The address of a primary that is gone for good, and whose shard this process is to take.
  std::string replaces;
};

struct NodeOptions {
  bool pooled() const { return peers.empty(); }
  const std::string& address() const { return pooled() ? pool.address : peers[shard]; }
  // How long a stop waits for the one disk or standby that can keep the state.
  absl::Duration stop_timeout() const { return 15 * disk_timeout; }
  bool HasQuota(const std::string& job) const {
    return quotas.contains(job) || quotas.contains("*");
  }

  // Every shard's address, and which of them this is. The first is the leader. In a pool there are
  // none, and each ShardHost has its own `shard`.
  std::vector<std::string> peers;
  uint32_t shard = 0;
  // In a pool: the Process.tenure of this copy of the shard.
  uint64_t tenure = 0;
  PoolOptions pool;

  Path data_dir;
  Path backup_dir;  // Empty for none.
  Credentials credentials;
  // A disk hangs once one call on it has taken this long. The data directory is probed ten times as
  // often.
  absl::Duration disk_timeout = absl::Seconds(20);

  // For tensors, with their bookkeeping, and for trainers.
  uint64_t max_memory_bytes = 0;
  // The most weights and optimizer state that a stored state may have, if that is more.
  uint64_t max_load_bytes = 0;
  MemoryBudget::Quotas quotas;
  // Of each job. Past this, it forgets those that have been silent longest.
  size_t remembered_trainers = 4096;
  // The most that copy-on-write may hold during a save, beyond max_memory_bytes.
  uint64_t save_buffer_bytes = uint64_t{256} << 20;

  // The least time between automatic snapshots. Zero for none.
  absl::Duration snapshot_interval = absl::Minutes(5);
  // For automatic snapshots, on each shard. By default, half of what the disk has for snapshots.
  std::optional<uint64_t> snapshot_budget_bytes;

  // How long a creator's claim outlives its last call.
  absl::Duration claim = absl::Seconds(10);
  CutLimits cut;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_RUNTIME_OPTIONS_H_
