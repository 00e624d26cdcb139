#ifndef PARAMD_PROTO_NET_CONNECTION_H_
#define PARAMD_PROTO_NET_CONNECTION_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "proto/base/descriptor.h"
#include "proto/net/address.h"
#include "proto/net/credentials.h"

namespace paramd {

// A gRPC channel on one socket that we have connected ourselves. It does not reconnect.
//
// gRPC's own connection management does not suit a cluster whose shards come and go: its back-off
// outlasts a restart. And it keeps what it has begun to write for as long as the peer does not
// read, even after a call is cancelled. Only shutting the socket down gets that memory back.
class Connection {
 public:
  // As ConnectSocket. A silent host gets two seconds at most.
  static absl::StatusOr<Connection> Open(const Address& address, const Credentials& credentials,
                                         absl::Time deadline,
                                         const std::function<bool()>& interrupted = {},
                                         size_t rotation = 0);

  // Adds the token, as it is now.
  static absl::Status Sign(const Credentials& credentials, grpc::ClientContext& context);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  // Whether the peer has closed it, or it has failed.
  bool IsBroken() const;
  // Makes every operation on the channel end soon.
  void Break() const;

 private:
  Connection() = default;

  // A duplicate of the one that gRPC owns.
  Descriptor socket_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace paramd

#endif  // PARAMD_PROTO_NET_CONNECTION_H_
