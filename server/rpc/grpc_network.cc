#include "server/rpc/grpc_network.h"

#include "proto/link.h"

namespace paramd {
namespace {

class GrpcLine final : public Line {
 public:
  GrpcLine(const std::string& address, const Credentials& credentials)
      : link_(address, credentials) {}

  absl::Status Call(const v1::PeerRequest& request, absl::Time deadline,
                    v1::PeerResponse& response) override {
    const absl::Status status = link_.Call("Peering/Call", request, deadline, response);
    // Shards take on new tokens one after another.
    if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status))
      return absl::UnavailableError(status.message());
    return absl::IsDeadlineExceeded(status) ? absl::UnavailableError("it does not answer") : status;
  }

  void Close() override { link_.Close(); }

 private:
  Link link_;
};

class GrpcNetwork final : public Network {
 public:
  explicit GrpcNetwork(Credentials credentials) : credentials_(std::move(credentials)) {}

  std::unique_ptr<Line> Dial(const std::string& address) override {
    return std::make_unique<GrpcLine>(address, credentials_);
  }

 private:
  const Credentials credentials_;
};

}  // namespace

std::unique_ptr<Network> MakeGrpcNetwork(const Credentials& credentials) {
  return std::make_unique<GrpcNetwork>(credentials);
}

}  // namespace paramd
