#ifndef PARAMD_SERVER_PEERS_PEER_CHANNEL_H_
#define PARAMD_SERVER_PEERS_PEER_CHANNEL_H_

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/net/network.h"
#include "proto/peer.pb.h"
#include "proto/status_macros.h"
#include "server/peers/calls.h"

namespace paramd {

// Calls to another process of the cluster. Thread-safe.
class PeerChannel {
 public:
  explicit PeerChannel(std::unique_ptr<Channel> channel) : channel_(std::move(channel)) {}

  // `envelope` is signed. UNAVAILABLE if the process cannot be reached in time.
  template <typename Request>
  absl::StatusOr<ReplyTo<Request>> Call(v1::PeerRequest envelope, Request request,
                                        absl::Time deadline) {
    ReplyTo<Request> reply;
    RETURN_IF_ERROR(Send(Enclose(std::move(envelope), std::move(request)), deadline, reply));
    return reply;
  }

  // The same for a request that is in its envelope already.
  absl::Status Send(const v1::PeerRequest& request, absl::Time deadline,
                    google::protobuf::MessageLite& response) {
    const absl::Status status = channel_->Call("Peering/Call", request, deadline, response);
    // Shards take on new tokens one after another.
    if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status))
      return absl::UnavailableError(status.message());
    return absl::IsDeadlineExceeded(status) ? absl::UnavailableError("it does not answer") : status;
  }

  // Fails the calls under way, and all later ones.
  void Close() { channel_->Close(); }

 private:
  const std::unique_ptr<Channel> channel_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_PEERS_PEER_CHANNEL_H_
