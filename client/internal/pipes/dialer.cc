#include "client/internal/pipes/dialer.h"

#include <algorithm>
#include <optional>

#include "absl/base/no_destructor.h"
#include "absl/container/inlined_vector.h"
#include "client/internal/pipes/pipe.h"
#include "client/internal/pipes/sharing.h"
#include "proto/net/frames.h"
#include "proto/net/socket.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

constexpr absl::Duration kHandshake = absl::Seconds(2);

class RealDialer final : public Dialer {
 public:
  Network& network() override { return Network::Grpc(); }

  absl::StatusOr<std::unique_ptr<Pipe>> OpenPipe(Session& session, const MapPtr& map,
                                                 uint32_t shard, absl::Time deadline) override {
    const Transport transport = session.options().transport;
    if (transport == Transport::kGrpc) return OpenGrpcPipe(session, map, shard, deadline);
    deadline = std::min(deadline, Now() + kHandshake);
    ASSIGN_OR_RETURN(const v1::OpenPipeResponse offer, session.AskForPipe(map, shard, deadline));
    if (transport == Transport::kAuto) {
      Descriptor local = ConnectLocalSocket(offer.local_socket());
      if (absl::StatusOr<Sharing> sharing =
              local.valid() ? Sharing::Create(kWindow) : absl::NotFoundError("");
          sharing.ok()) {
        return OpenSocketPipe(std::move(local), *std::move(sharing), offer, deadline);
      }
    }
    if (offer.plain() && !session.credentials().has_tls()) {
      ASSIGN_OR_RETURN(Descriptor socket,
                       ConnectSocket(map->addresses[shard], deadline, session.GiveUp(map, shard)));
      absl::StatusOr<std::unique_ptr<Pipe>> pipe =
          OpenSocketPipe(std::move(socket), std::nullopt, offer, deadline);
      if (pipe.ok()) return pipe;
    }
    return OpenGrpcPipe(session, map, shard, std::max(deadline, Now() + absl::Milliseconds(100)));
  }

  void AwaitPipes(absl::Span<const Pipe* const> pipes, absl::Time until) override {
    absl::InlinedVector<pollfd, 4> sockets;
    for (const Pipe* pipe : pipes)
      sockets.push_back(static_cast<const PolledPipe*>(pipe)->Awaits());
    AwaitSockets(absl::MakeSpan(sockets), until);
  }
};

}  // namespace

Dialer& Dialer::Real() {
  static absl::NoDestructor<RealDialer> dialer;
  return *dialer;
}

}  // namespace paramd::internal
