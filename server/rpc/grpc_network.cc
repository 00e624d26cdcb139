#include "server/rpc/grpc_network.h"

#include <deque>

#include "proto/link.h"

namespace paramd {
namespace {

class GrpcNetwork final : public Network {
 public:
  GrpcNetwork(const std::vector<std::string>& addresses, const Credentials& credentials) {
    for (const std::string& address : addresses) links_.emplace_back(address, credentials);
  }

  absl::Status Call(uint32_t shard, const v1::PeerRequest& request, absl::Time deadline,
                    v1::PeerResponse& response) override {
    const absl::Status status = links_[shard].Call("Peering/Call", request, deadline, response);
    // Shards take on new tokens one after another.
    if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status))
      return absl::UnavailableError(status.message());
    return absl::IsDeadlineExceeded(status) ? absl::UnavailableError("it does not answer") : status;
  }

  void Close() override {
    for (Link& link : links_) link.Close();
  }

 private:
  std::deque<Link> links_;
};

}  // namespace

std::unique_ptr<Network> MakeGrpcNetwork(const std::vector<std::string>& addresses,
                                         const Credentials& credentials) {
  return std::make_unique<GrpcNetwork>(addresses, credentials);
}

}  // namespace paramd
