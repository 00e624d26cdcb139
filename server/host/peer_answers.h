#ifndef PARAMD_SERVER_HOST_PEER_ANSWERS_H_
#define PARAMD_SERVER_HOST_PEER_ANSWERS_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/peer.pb.h"

namespace paramd {

class ShardHost;

// The longest that the leader works on a shard's Join.
inline constexpr absl::Duration kJoinTimeout = absl::Seconds(10);

// Checks that a call has come to the right process and passes the fence, and has the right part of
// the shard or the leader answer it. It is as PeerHandler::Handle.
absl::Status AnswerPeer(ShardHost& host, const v1::PeerRequest& envelope, absl::Time deadline,
                        google::protobuf::MessageLite& reply);

}  // namespace paramd

#endif  // PARAMD_SERVER_HOST_PEER_ANSWERS_H_
