#ifndef PARAMD_SERVER_CLUSTER_NETWORK_H_
#define PARAMD_SERVER_CLUSTER_NETWORK_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/peer.pb.h"

namespace paramd {

// Calls to one other process. Thread-safe.
class Line {
 public:
  virtual ~Line() = default;

  // Has its Node::HandlePeer answer. UNAVAILABLE if it cannot be reached in time.
  virtual absl::Status Call(const v1::PeerRequest& request, absl::Time deadline,
                            v1::PeerResponse& response) = 0;
  // Fails the calls under way, and all later ones.
  virtual void Close() = 0;
};

// How a process reaches the others. Thread-safe.
class Network {
 public:
  virtual ~Network() = default;
  // It connects with the first call.
  virtual std::unique_ptr<Line> Dial(const std::string& address) = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CLUSTER_NETWORK_H_
