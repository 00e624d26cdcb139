#ifndef PARAMD_SERVER_SHARD_ADOPTION_H_
#define PARAMD_SERVER_SHARD_ADOPTION_H_

#include "absl/status/statusor.h"
#include "proto/peer.pb.h"
#include "server/shard/shard_core.h"

namespace paramd {

// Brings a shard's slots, ledger, tensors and files in line with what the leader has decided. A
// standby does the same when it replays the event. It needs a turn for the ledger or, with a
// placement, for everything.
absl::StatusOr<v1::AdoptReply> Adopt(ShardCore& shard, const v1::PeerRequest::Adopt& adopt);

// Takes on the step count and the version that a cut has found for a tensor. A shard that has
// `crashed` takes on the team too.
void AdoptCounts(ShardCore& shard, const v1::TensorState& counts, bool crashed);

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_ADOPTION_H_
