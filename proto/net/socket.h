#ifndef PARAMD_PROTO_NET_SOCKET_H_
#define PARAMD_PROTO_NET_SOCKET_H_

#include <sys/socket.h>
#include <sys/un.h>

#include <functional>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/base/descriptor.h"
#include "proto/net/address.h"

namespace paramd {

// Has a TCP socket send at once, and notice a host that has gone.
void TuneSocket(const Descriptor& socket);

// A name in the abstract namespace of Unix sockets.
struct LocalAddress {
  explicit LocalAddress(std::string_view name);
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t size;
};

// Not valid if no process of this host listens there.
Descriptor ConnectLocalSocket(std::string_view name);

// Returns a connected, non-blocking TCP socket that notices a host that has gone. Fails with
// UNAVAILABLE. A name's addresses are tried in turn, after skipping `rotation` of them, and one
// that is silent holds up the next for a moment only.
absl::StatusOr<Descriptor> ConnectSocket(const Address& address, absl::Time deadline,
                                         const std::function<bool()>& interrupted = {},
                                         size_t rotation = 0);

}  // namespace paramd

#endif  // PARAMD_PROTO_NET_SOCKET_H_
