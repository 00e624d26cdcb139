#include "server/api/rpc/listener.h"

#include <sys/resource.h>
#include <sys/socket.h>

#include <system_error>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"
#include "proto/net/frames.h"
#include "proto/net/socket.h"
#include "server/api/rpc/pipes.h"

namespace paramd {
namespace {

// For files, peers and gRPC's own use.
constexpr rlim_t kOwnDescriptors = 32;
constexpr rlim_t kSpareDescriptors = 256;
constexpr absl::Duration kFirstByte = absl::Seconds(10);

Descriptor Listen(const sockaddr* address, socklen_t size) {
  Descriptor listening(socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(listening.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  return bind(listening.get(), address, size) == 0 && listen(listening.get(), SOMAXCONN) == 0
             ? std::move(listening)
             : Descriptor();
}

void StartPipe(Descriptor socket, bool local, const Listener::Handlers& handlers) {
  try {
    Detach([&handlers, socket = std::move(socket), local] { handlers.pipe(socket, local); });
  } catch (const std::system_error&) {
    handlers.refused();
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const std::string& address,
                                                         uint32_t most_connections) {
  std::unique_ptr<Listener> listener(new Listener);
  ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
  ASSIGN_OR_RETURN(const Address::Resolved resolved, parsed.Resolve());
  listener->port_ = Listen(resolved->ai_addr, resolved->ai_addrlen);
  if (!listener->port_.valid()) return CannotListen(address);
  listener->local_socket_ = "paramd-" + absl::BytesToHexString(AsText(AsBytes(NewSecret())));
  const LocalAddress local(listener->local_socket_);
  listener->local_ = Listen(local.get(), local.size);

  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  const rlim_t usable = files.rlim_max - std::min(files.rlim_max / 2, kSpareDescriptors);
  listener->highest_descriptor_ =
      static_cast<int>(std::min(usable, most_connections + kOwnDescriptors));
  return listener;
}

Descriptor Listener::Accept(const Descriptor& listening, const Handlers& handlers) const {
  Descriptor socket(accept4(listening.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket.valid() && errno != EAGAIN) Sleep(absl::Milliseconds(10));
  // A new descriptor is the lowest that is free, so it counts the connections that gRPC holds too.
  if (socket.get() <= highest_descriptor_) return socket;
  handlers.refused();
  return Descriptor();
}

void Listener::Run(const Handlers& handlers) const {
  struct Silent {
    Descriptor socket;
    absl::Time since;
  };
  std::vector<Silent> silent;
  while (true) {
    std::vector<pollfd> watched = {{port_.get(), POLLIN}, {local_.get(), POLLIN}};
    for (const Silent& connection : silent) watched.push_back({connection.socket.get(), POLLIN});
    poll(watched.data(), watched.size(), silent.empty() ? -1 : 1000);
    const absl::Time now = Now();
    for (size_t i = 0; i < silent.size(); ++i) {
      if (watched[i + 2].revents == 0) continue;
      Descriptor socket = std::exchange(silent[i].socket, Descriptor());
      char first = 0;
      if (recv(socket.get(), &first, 1, MSG_PEEK) != 1) continue;
      first == Hello().magic[0] ? StartPipe(std::move(socket), /*local=*/false, handlers)
                                : handlers.grpc(std::move(socket));
    }
    std::erase_if(silent, [&](const Silent& connection) {
      return !connection.socket.valid() || now - connection.since > kFirstByte;
    });
    if (Descriptor socket = watched[0].revents == 0 ? Descriptor() : Accept(port_, handlers);
        socket.valid()) {
      TuneSocket(socket);
      silent.push_back({std::move(socket), now});
    }
    if (Descriptor socket = watched[1].revents == 0 ? Descriptor() : Accept(local_, handlers);
        socket.valid()) {
      StartPipe(std::move(socket), /*local=*/true, handlers);
    }
  }
}

}  // namespace paramd
