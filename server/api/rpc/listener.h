#ifndef PARAMD_SERVER_API_RPC_LISTENER_H_
#define PARAMD_SERVER_API_RPC_LISTENER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "proto/base/descriptor.h"

namespace paramd {

// Accepts connections on the daemon's port and on a Unix socket, and tells gRPC's from pipes by
// their first byte.
class Listener {
 public:
  struct Handlers {
    std::function<void(Descriptor socket)> grpc;
    // Is called on a thread of its own.
    std::function<void(const Descriptor& socket, bool local)> pipe;
    std::function<void()> refused;
  };

  // `address` is numeric. Connections past `most_connections` are closed at once.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const std::string& address,
                                                        uint32_t most_connections);

  // A name in the abstract namespace, which only processes of this host can reach.
  const std::string& local_socket() const { return local_socket_; }

  // Never returns: the process ends with its connections open.
  [[noreturn]] void Run(const Handlers& handlers) const;

 private:
  Listener() = default;

  Descriptor Accept(const Descriptor& listening, const Handlers& handlers) const;

  Descriptor port_;
  Descriptor local_;
  std::string local_socket_;
  int highest_descriptor_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_API_RPC_LISTENER_H_
