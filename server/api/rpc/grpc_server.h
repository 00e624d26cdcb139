#ifndef PARAMD_SERVER_API_RPC_GRPC_SERVER_H_
#define PARAMD_SERVER_API_RPC_GRPC_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/api/node.h"

namespace paramd {

struct ServerOptions {
  // These are numeric, so that exactly one socket is bound.
  std::string address;
  // For health checks alone, and without TLS, which Kubernetes's probes cannot speak. Empty for
  // none.
  std::string health_address;
  Credentials credentials;
  bool mutual_tls = false;
  uint32_t max_connections = 4096;
  // For the messages that are being worked on.
  uint64_t message_bytes = uint64_t{256} << 20;
  // How much a gRPC stream may send ahead of what the shard reads.
  uint64_t stream_window_bytes = uint64_t{8} << 20;
};

// Serves a node over gRPC and pipes, with health checks and reflection, until the process ends.
class GrpcServer {
 public:
  static absl::StatusOr<GrpcServer*> Listen(const ServerOptions& options, Node& node);

  virtual ~GrpcServer() = default;

  // What health checks answer, which starts as not serving. The service "live" is always serving.
  virtual void SetHealthy(bool healthy) = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_API_RPC_GRPC_SERVER_H_
