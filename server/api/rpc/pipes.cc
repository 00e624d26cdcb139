#include "server/api/rpc/pipes.h"

#include <sys/random.h>
#include <sys/socket.h>

#include "absl/cleanup/cleanup.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/arena.h"
#include "proto/base/cords.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "server/api/rpc/regions.h"

namespace paramd {
namespace {

constexpr absl::Duration kHandshake = absl::Seconds(10);
// The thread, the buffers that stay between frames, and the trainer's other connection.
constexpr uint64_t kPipeBytes = uint64_t{256} << 10;
constexpr size_t kMostTickets = 4096;

absl::Cord Lend(Bytes bytes) {
  return absl::MakeCordFromExternal(AsText(bytes), [] {});
}

// One pipe, after its hello.
class Conversation {
 public:
  Conversation(Node& node, Capacity& capacity, Call call, int socket, Inbox& inbox)
      : node_(node), capacity_(capacity), call_(std::move(call)), socket_(socket), inbox_(inbox) {}

  void Run() {
    const absl::StatusOr<Throttle::Lease> connection =
        capacity_.TakeConnection(call_.token, kPipeBytes);
    absl::Status status = connection.status();
    while (status.ok()) status = Answer();
    capacity_.CountShared(shared_bytes_, 0);
    Frame frame{.code = static_cast<uint32_t>(status.code()),
                .message_bytes = static_cast<uint32_t>(status.message().size())};
    Transfer last;
    last.Add(BytesOfObject(frame));
    last.Add(AsBytes(status.message()));
    const absl::Time deadline = Now() + kHandshake;
    if (!SendAll(socket_, last, deadline).ok()) return;
    // To close with bytes unread would reset the connection, and could lose the status.
    shutdown(socket_, SHUT_WR);
    do {
      last.Add(values_.Reserve(size_t{64} << 10));
    } while (ReceiveAll(socket_, inbox_, last, deadline).ok() && Now() < deadline);
  }

 private:
  // Sets the route, and returns the request's values.
  absl::StatusOr<absl::Cord> Receive(const Frame& frame) {
    extents_.resize(frame.inputs + frame.outputs);
    const MutableBytes inline_values = values_.Reserve(frame.inputs == 0 ? frame.value_bytes : 0);
    transfer_.Add(AsBytes(extents_));
    transfer_.Add(message_.Reserve(frame.message_bytes));
    transfer_.Add(inline_values);
    RETURN_IF_ERROR(ReceiveAll(socket_, inbox_, transfer_, Now() + Capacity::kMessageTime, stall_));
    for (const Descriptor& file : std::exchange(inbox_.descriptors, {}))
      RETURN_IF_ERROR(regions_.Map(file));
    absl::Cord values = Lend(inline_values);
    outputs_.clear();
    for (size_t i = 0; i < extents_.size(); ++i) {
      ASSIGN_OR_RETURN(const MutableBytes view, regions_.View(extents_[i]));
      if (i >= frame.inputs) {
        outputs_.push_back(view);
      } else if (values.size() + view.size() <= frame.value_bytes) {
        values.Append(Lend(view));
      }
    }
    if (values.size() != frame.value_bytes)
      return absl::InvalidArgumentError("the extents do not add up to the frame's values");
    call_.route.most_reply_bytes = frame.reply_bytes;
    call_.route.shared = frame.inputs > 0;
    call_.route.into = outputs_;
    return values;
  }

  // To keep the pages spares each message its page faults, so they go only when memory is short.
  void LimitSharedMemory() {
    const uint64_t resident = regions_.resident_bytes();
    if (resident == 0 || capacity_.CountShared(std::exchange(shared_bytes_, resident), resident))
      return;
    regions_.Evict();
    capacity_.CountShared(std::exchange(shared_bytes_, 0), 0);
    // A reply that is written later makes these resident again.
    for (const Extent& extent : extents_) regions_.View(extent).IgnoreError();
  }

  absl::Status Answer() {
    Frame frame;
    transfer_.Add(BytesOfObject(frame));
    RETURN_IF_ERROR(ReceiveAll(socket_, inbox_, transfer_));
    if (std::max({frame.message_bytes, frame.value_bytes, frame.reply_bytes}) > kMaxFrameBytes) {
      return absl::InvalidArgumentError(
          absl::StrCat("a pipe takes a message, values and a reply of ", HumanBytes(kMaxFrameBytes),
                       " each at most"));
    }
    const uint64_t bytes = uint64_t{frame.message_bytes} + frame.value_bytes + frame.reply_bytes;
    ASSIGN_OR_RETURN(Throttle::Lease lease, capacity_.TakeRoom(call_.token, bytes));
    const auto release = [&] {
      LimitSharedMemory();
      if (lease == nullptr) return;
      message_ = {};
      values_ = {};
      lease = nullptr;
      // The frame's room covered its reply, which now needs room of its own, unless it is shared.
      if (outputs_.empty()) call_.route.reserve = capacity_.ReserveFor(call_.token);
    };
    const absl::Cleanup at_last = release;
    call_.route.reserve = nullptr;
    call_.route.release = std::cref(release);
    const bool crowded = lease != nullptr && capacity_.IsCrowded();
    // A push that waits for a cut must soon make room for those that the cut waits for.
    call_.deadline = crowded ? Now() + absl::Milliseconds(500) : absl::InfiniteFuture();
    stall_ = crowded ? absl::Seconds(1) : Capacity::kMessageTime;
    ASSIGN_OR_RETURN(const absl::Cord values, Receive(frame));
    google::protobuf::Arena arena(reinterpret_cast<char*>(block_.data()), block_.size());
    auto& request = *google::protobuf::Arena::Create<v1::ExchangeRequest>(&arena);
    if (!request.ParseFromString(AsText({message_.data(), frame.message_bytes}))) {
      return absl::InvalidArgumentError(
          "the request is not a well-formed paramd.v1.ExchangeRequest");
    }
    if (request.has_push()) request.mutable_push()->set_values(values);
    reply_.Clear();
    if (absl::Status status = node_.Exchange(call_, request, reply_); !status.ok()) {
      node_.CountRefusal(absl::StatusCodeToString(status.code()));
      return status;
    }
    const absl::Cord weights = reply_.values();
    reply_.clear_values();
    reply_.SerializeToString(&text_);
    frame = {.message_bytes = static_cast<uint32_t>(text_.size()),
             .value_bytes = static_cast<uint32_t>(weights.size())};
    transfer_.Add(BytesOfObject(frame));
    transfer_.Add(AsBytes(text_));
    for (const std::string_view chunk : weights.Chunks()) transfer_.Add(AsBytes(chunk));
    // Half a frame cannot be followed by a status.
    absl::Status sent = SendAll(socket_, transfer_, Now() + Capacity::kMessageTime, stall_);
    if (!sent.ok()) shutdown(socket_, SHUT_RDWR);
    return sent;
  }

  Node& node_;
  Capacity& capacity_;
  Call call_;
  const int socket_;
  Inbox& inbox_;
  Regions regions_;
  // As last counted.
  uint64_t shared_bytes_ = 0;
  absl::Duration stall_;

  // Kept from one request to the next.
  const Buffer block_{size_t{128} << 10};
  Transfer transfer_;
  std::vector<Extent> extents_;
  std::vector<MutableBytes> outputs_;
  Buffer message_;
  Buffer values_;
  v1::Values reply_;
  std::string text_;
};

}  // namespace

std::array<char, 16> NewSecret() {
  std::array<char, 16> secret{};
  CHECK_EQ(getentropy(secret.data(), secret.size()), 0);
  return secret;
}

absl::Status Pipes::Open(const Call& call, const v1::OpenPipeRequest& request,
                         v1::OpenPipeResponse& response) {
  RETURN_IF_ERROR(node_.AdmitPipe(call, request.caller()));
  const Secret secret = NewSecret();
  Ticket ticket{call, NewSecret(), Now() + kHandshake};
  ticket.call.route = {};  // A pipe takes room for its replies by the frame.
  const MutexLock lock(mu_);
  std::erase_if(tickets_, [now = Now()](const auto& entry) { return entry.second.lapses < now; });
  // A caller that loses its ticket asks again, or stays with gRPC.
  if (tickets_.size() >= kMostTickets) tickets_.erase(tickets_.begin());
  tickets_[secret] = ticket;
  response.set_ticket(AsText(AsBytes(secret)));
  response.set_proof(AsText(AsBytes(ticket.proof)));
  response.set_local_socket(local_socket_);
  response.set_plain(plain_);
  return absl::OkStatus();
}

std::optional<Pipes::Ticket> Pipes::Redeem(const Hello& hello) {
  const MutexLock lock(mu_);
  auto ticket = tickets_.extract(hello.secret);
  if (ticket.empty() || hello.magic != Hello().magic || ticket.mapped().lapses < Now())
    return std::nullopt;
  return std::move(ticket.mapped());
}

void Pipes::Serve(const Descriptor& socket, bool local) {
  Inbox inbox;
  Hello hello;
  Transfer transfer;
  transfer.Add(BytesOfObject(hello));
  if (!(local || plain_) || !ReceiveAll(socket.get(), inbox, transfer, Now() + kHandshake).ok())
    return;
  const std::optional<Ticket> ticket = Redeem(hello);
  if (!ticket) return;
  hello.secret = ticket->proof;
  transfer.Add(BytesOfObject(hello));
  if (SendAll(socket.get(), transfer, Now() + kHandshake).ok())
    Conversation(node_, capacity_, ticket->call, socket.get(), inbox).Run();
}

}  // namespace paramd
