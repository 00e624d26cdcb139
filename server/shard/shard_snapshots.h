#ifndef PARAMD_SERVER_SHARD_SHARD_SNAPSHOTS_H_
#define PARAMD_SERVER_SHARD_SHARD_SNAPSHOTS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "server/shard/shard_core.h"

namespace paramd {

// A shard's answers to the leader's calls about snapshots. They can take long, and so take no turn
// for their work on files.

absl::Status Verify(ShardCore& shard, const v1::PeerRequest::Verify& verify,
                    v1::VerifyReply& reply);
absl::Status BackUp(ShardCore& shard, const v1::PeerRequest::BackUp& request,
                    v1::BackUpReply& reply);

// A primary has its standby do the same as itself in these two.
absl::Status Fetch(ShardCore& shard, const v1::PeerRequest::Fetch& fetch);
absl::Status Finish(ShardCore& shard, uint64_t serial, v1::FinishReply& reply);

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_SHARD_SNAPSHOTS_H_
