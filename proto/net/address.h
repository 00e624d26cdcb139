#ifndef PARAMD_PROTO_NET_ADDRESS_H_
#define PARAMD_PROTO_NET_ADDRESS_H_

#include <netdb.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/base/environment.h"

namespace paramd {

// How often a call that waits asks whether it is to go on.
inline constexpr absl::Duration kInterruptPeriod = absl::Milliseconds(50);

// HOST:PORT, with an IPv6 host in brackets.
struct Address {
  using Resolved = std::shared_ptr<const addrinfo>;

  // Takes no notice of letter case, or of spaces around the text.
  static absl::StatusOr<Address> Parse(std::string_view text);

  std::string ToString() const;

  // A list of TCP addresses. UNAVAILABLE if the host is unknown, which it may not stay, or if the
  // name server has not answered by the deadline.
  absl::StatusOr<Resolved> Resolve(absl::Time deadline = Now() + absl::Seconds(30),
                                   const std::function<bool()>& interrupted = {}) const;

  std::string host;
  uint16_t port = 0;
};

// Whether a host is a numeric address that only this machine can reach.
bool IsLoopback(const std::string& host);

absl::Status CannotListen(std::string_view address);

}  // namespace paramd

#endif  // PARAMD_PROTO_NET_ADDRESS_H_
