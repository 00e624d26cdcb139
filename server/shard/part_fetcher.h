#ifndef PARAMD_SERVER_SHARD_PART_FETCHER_H_
#define PARAMD_SERVER_SHARD_PART_FETCHER_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "proto/base/mutex.h"
#include "server/checkpoint/archive.h"
#include "server/membership/pool.h"
#include "server/peers/peer_clients.h"
#include "server/runtime/options.h"
#include "server/shard/ledger_copy.h"

namespace paramd {

// Gets the parts of snapshots that a standby lacks, or a shard that gains slots. Thread-safe.
class PartFetcher {
 public:
  // Without a `pool`, a shard has written all its parts itself, and nothing is fetched.
  PartFetcher(const NodeOptions& options, const Archive& archive, const LedgerCopy& ledger,
              const PeerClients& peers, const Pool* pool)
      : options_(options), archive_(archive), ledger_(ledger), peers_(peers), pool_(pool) {}

  // Of all snapshots in the ledger, and of those in the request. A part that no process has is
  // passed over.
  absl::Status Fetch(const v1::PeerRequest::Fetch& request);

  // Of the snapshots that the shard is about to load. UNAVAILABLE if a part is still missing, until
  // that has been so for long enough that its holder is unlikely to come back.
  absl::Status Require(absl::Span<const v1::Manifest> manifests);

 private:
  // Returns whether the shard has all their parts now.
  absl::StatusOr<bool> FetchMissing(absl::Span<const v1::Manifest> manifests)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // False if no process has it.
  absl::StatusOr<bool> FetchPart(const v1::Manifest& manifest, uint32_t part);

  const NodeOptions& options_;
  const Archive& archive_;
  const LedgerCopy& ledger_;
  const PeerClients& peers_;
  const Pool* const pool_;
  // One fetch at a time, so that no part comes twice.
  Mutex mu_;
  absl::Time missing_since_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_PART_FETCHER_H_
