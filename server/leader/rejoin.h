// What the leader decides when shards rejoin: after a start, a crash, a takeover, a resize, or a
// cut that some shard has missed the end of.

#ifndef PARAMD_SERVER_LEADER_REJOIN_H_
#define PARAMD_SERVER_LEADER_REJOIN_H_

#include "absl/types/span.h"
#include "server/leader/drained.h"
#include "server/peers/peer_clients.h"

namespace paramd {

// Each job's newest team change. A leader that stops part way through a cut can leave some shards
// with a change, and some without.
v1::PeerRequest::Adopt NewestTeamChanges(absl::Span<const v1::AdoptReply> answers);

// The end of a rejoin cut: the counts that all shards take on, and the ledger with the losses that
// shards have reported.
v1::PeerRequest::Act DecideRejoin(const Drained& drained, const v1::Ledger& ledger,
                                  const PeerClients& peers);

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_REJOIN_H_
