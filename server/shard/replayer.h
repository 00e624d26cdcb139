#ifndef PARAMD_SERVER_SHARD_REPLAYER_H_
#define PARAMD_SERVER_SHARD_REPLAYER_H_

#include <cstdint>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "proto/peer.pb.h"
#include "server/shard/shard_core.h"

namespace paramd {

// Applies another shard's events: all of its primary's for a standby, and the leader's briefings
// for a shard that a resize adds. It needs a turn for everything.
class Replayer {
 public:
  explicit Replayer(ShardCore& shard) : shard_(shard) {}

  absl::Status Replay(const v1::Event& event);

 private:
  absl::Status TakeSeed(const v1::Event::Seed& seed);
  absl::Status ReplayAdopt(const v1::PeerRequest::Adopt& adopt);

  ShardCore& shard_;
  // The generations of the drafts that did not fit here.
  absl::flat_hash_set<uint64_t> missed_drafts_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_REPLAYER_H_
