#ifndef PARAMD_SERVER_SHARD_PART_FETCHER_H_
#define PARAMD_SERVER_SHARD_PART_FETCHER_H_

#include "server/peers/peer_clients.h"
#include "server/shard/shard.h"

namespace paramd {

// Gets the parts of snapshots that a standby lacks, or a shard that gains slots. Thread-safe.
class PartFetcher {
 public:
  PartFetcher(const NodeOptions& options, const Shard& shard, const PeerClients& peers)
      : options_(options), shard_(shard), peers_(peers) {}

  // Of all snapshots in the ledger, and of those in the request. A part that no process has is
  // passed over.
  absl::Status Fetch(const v1::PeerRequest::Fetch& request);

 private:
  absl::Status FetchPart(const v1::Manifest& manifest, uint32_t part);

  const NodeOptions& options_;
  const Shard& shard_;
  const PeerClients& peers_;
  // One at a time, so that no part comes twice.
  Mutex mu_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_PART_FETCHER_H_
