#ifndef PARAMD_SERVER_SHARD_PART_FETCHER_H_
#define PARAMD_SERVER_SHARD_PART_FETCHER_H_

#include "server/peers/peer_clients.h"
#include "server/shard/shard.h"

namespace paramd {

// Gets the parts of snapshots that a standby lacks, or a shard that gains slots. Thread-safe.
class PartFetcher {
 public:
  PartFetcher(const NodeOptions& options, const Shard& shard, const PeerClients& peers,
              const Pool& pool)
      : options_(options), shard_(shard), peers_(peers), pool_(pool) {}

  // Of all snapshots in the ledger, and of those in the request. A part that no process has is
  // passed over.
  absl::Status Fetch(const v1::PeerRequest::Fetch& request);

 private:
  absl::StatusOr<bool> HasPart(const v1::Manifest& manifest, uint32_t part)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status FetchPart(const v1::Manifest& manifest, uint32_t part);

  const NodeOptions& options_;
  const Shard& shard_;
  const PeerClients& peers_;
  const Pool& pool_;
  // One at a time, so that no part comes twice.
  Mutex mu_;
  // The snapshot and the checksum of each file here that is known to be the right one.
  std::set<std::pair<uint64_t, uint64_t>> identified_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_PART_FETCHER_H_
