#include "proto/net/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

// The head start of each address over the next, as in RFC 8305.
constexpr absl::Duration kAttemptDelay = absl::Milliseconds(250);

// The attempts to connect to a name's addresses that are under way.
class Attempts {
 public:
  bool empty() const { return sockets_.empty(); }
  // The errno of the latest failure.
  int error() const { return error_; }

  void Start(const addrinfo& to) {
    Descriptor fd(socket(to.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd.valid() && (connect(fd.get(), to.ai_addr, to.ai_addrlen) == 0 || errno == EINPROGRESS)) {
      sockets_.push_back(std::move(fd));
    } else {
      error_ = errno;
    }
  }

  // Returns a socket that has connected within `most`, or else one that is not valid.
  Descriptor Await(absl::Duration most) {
    std::vector<pollfd> watched;
    watched.reserve(sockets_.size());
    for (const Descriptor& fd : sockets_) watched.push_back({fd.get(), POLLOUT});
    const timespec timeout = absl::ToTimespec(most);
    if (empty() || ppoll(watched.data(), watched.size(), &timeout, nullptr) <= 0)
      return Descriptor();
    const auto ended =
        sockets_.begin() + (std::ranges::find_if(watched, &pollfd::revents) - watched.begin());
    Descriptor fd = std::move(*ended);
    sockets_.erase(ended);
    socklen_t size = sizeof error_;
    if (getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error_, &size) != 0) error_ = errno;
    return error_ == 0 ? std::move(fd) : Descriptor();
  }

 private:
  std::vector<Descriptor> sockets_;
  int error_ = 0;
};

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
                                         const std::function<bool()>& interrupted,
                                         size_t rotation) {
  ASSIGN_OR_RETURN(const Address::Resolved resolved, address.Resolve(deadline, interrupted));
  std::vector<const addrinfo*> candidates;
  for (const addrinfo* to = resolved.get(); to != nullptr; to = to->ai_next)
    candidates.push_back(to);
  const auto failure = [](int error) {
    return absl::UnavailableError("cannot connect: " + std::generic_category().message(error));
  };
  Attempts attempts;
  absl::Time next_start;
  for (size_t started = 0; started < candidates.size() || !attempts.empty();) {
    if (started < candidates.size() && (attempts.empty() || Now() >= next_start)) {
      attempts.Start(*candidates[(rotation + started++) % candidates.size()]);
      // Every address gets its turn before the deadline.
      next_start = Now() + std::min(kAttemptDelay,
                                    (deadline - Now()) / static_cast<int64_t>(candidates.size()));
    }
    Descriptor fd = attempts.Await(std::clamp(deadline - Now(), {}, kInterruptPeriod));
    if (fd.valid()) {
      TuneSocket(fd);
      return fd;
    }
    if (!attempts.empty() && (Now() >= deadline || (interrupted && interrupted())))
      return failure(ETIMEDOUT);
  }
  return failure(attempts.error());
}

}  // namespace paramd
