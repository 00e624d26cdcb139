#include "proto/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/clock.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

// Returns 0 or an errno.
int Connect(int fd, const addrinfo& to, absl::Time deadline,
            const std::function<bool()>& interrupted) {
  if (connect(fd, to.ai_addr, to.ai_addrlen) != 0 && errno != EINPROGRESS) return errno;
  pollfd writable{.fd = fd, .events = POLLOUT};
  const auto left = [&] {
    return static_cast<int>(
        absl::ToInt64Milliseconds(std::clamp(deadline - Now(), {}, kInterruptPeriod)));
  };
  while (TEMP_FAILURE_RETRY(poll(&writable, 1, left())) != 1) {
    if (left() == 0 || (interrupted && interrupted())) return ETIMEDOUT;
  }
  int error = 0;
  socklen_t size = sizeof error;
  return getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

}  // namespace

void TuneSocket(const Descriptor& socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // The kernel's probes need no thread, as HTTP/2 pings would, while the trainer computes.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 30'000);
}

LocalAddress::LocalAddress(std::string_view name)
    : size(offsetof(sockaddr_un, sun_path) + 1 +
           name.copy(address.sun_path + 1, sizeof address.sun_path - 1)) {}

Descriptor ConnectLocalSocket(std::string_view name) {
  const LocalAddress address(name);
  Descriptor fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  return connect(fd.get(), address.get(), address.size) == 0 ? std::move(fd) : Descriptor();
}

absl::StatusOr<Descriptor> ConnectSocket(const Address& address, absl::Time deadline,
                                         const std::function<bool()>& interrupted) {
  ASSIGN_OR_RETURN(const Address::Resolved resolved, address.Resolve());
  int error = 0;
  for (const addrinfo* to = resolved.get(); to != nullptr; to = to->ai_next) {
    Descriptor fd(socket(to->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    error = fd.valid() ? Connect(fd.get(), *to, deadline, interrupted) : errno;
    if (error != 0) continue;
    TuneSocket(fd);
    return fd;
  }
  return absl::UnavailableError(
      absl::StrCat("cannot connect: ", std::generic_category().message(error)));
}

}  // namespace paramd
