#ifndef PARAMD_SERVER_RPC_GRPC_SERVER_H_
#define PARAMD_SERVER_RPC_GRPC_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/cluster/node.h"

namespace paramd {

// Serves a node over gRPC and pipes, with health checks and reflection, until the process ends.
class GrpcServer {
 public:
  // `address` is numeric, so that exactly one socket is bound.
  static absl::StatusOr<GrpcServer*> Listen(const std::string& address, Node& node);

  virtual ~GrpcServer() = default;

  // What health checks answer, which starts as not serving.
  virtual void SetHealthy(bool healthy) = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_RPC_GRPC_SERVER_H_
