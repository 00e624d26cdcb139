#include "server/api/rpc/exchange_stream.h"

#include <memory>
#include <optional>

#include "google/protobuf/arena.h"
#include "grpcpp/alarm.h"
#include "proto/base/environment.h"
#include "proto/limits.h"
#include "proto/net/grpc_settings.h"
#include "server/api/rpc/parse.h"

namespace paramd {
namespace {

// The thread, the buffers of TLS, and the trainer's other connection.
constexpr uint64_t kStreamBytes = uint64_t{384} << 10;
// While room is short, a sender that is slower than this loses it.
constexpr double kLeastBytesPerSecond = 1e6;

// Cancels a call, unless this is destroyed first. gRPC gives a single read or write no deadline.
class Watchdog {
 public:
  Watchdog(grpc::ServerContext& context, absl::Duration time) {
    watched_->context = &context;
    alarm_.Set(ToGrpc(Now() + time), [watched = watched_](bool expired) {
      const MutexLock lock(watched->mu);
      if (expired && watched->context != nullptr) watched->context->TryCancel();
    });
  }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() {
    const MutexLock lock(watched_->mu);
    watched_->context = nullptr;
  }

 private:
  struct Watched {
    Mutex mu;
    grpc::ServerContext* context = nullptr;
  };

  const std::shared_ptr<Watched> watched_ = std::make_shared<Watched>();
  grpc::Alarm alarm_;
};

// Bounds how long a trainer that has stalled can keep the room of a message of so many bytes.
void Watch(std::optional<Watchdog>& watchdog, grpc::ServerContext& context,
           const Capacity& capacity, uint64_t bytes) {
  if (bytes <= kFreeMessageBytes) return;
  const absl::Duration slack = capacity.IsCrowded() ? absl::Seconds(1) : Capacity::kMessageTime;
  watchdog.emplace(context,
                   slack + absl::Seconds(static_cast<double>(bytes) / kLeastBytesPerSecond));
}

}  // namespace

absl::Status ExchangeStream::Run(uint64_t window_bytes) {
  ASSIGN_OR_RETURN(const Throttle::Lease seat,
                   capacity_.TakeConnection(call_.token, kStreamBytes + window_bytes));
  for (grpc::ByteBuffer bytes; Read(bytes);) RETURN_IF_ERROR(Answer(bytes));
  return absl::OkStatus();
}

bool ExchangeStream::Read(grpc::ByteBuffer& bytes) {
  std::optional<Watchdog> watchdog;
  Watch(watchdog, context_, capacity_, room_bytes_);
  return messages_.Read(&bytes);
}

absl::Status ExchangeStream::Answer(grpc::ByteBuffer& bytes) {
  v1::Values reply;
  {
    google::protobuf::Arena arena(reinterpret_cast<char*>(block_.data()), block_.size());
    auto& request = *google::protobuf::Arena::Create<v1::ExchangeRequest>(&arena);
    RETURN_IF_ERROR(ParseRequest(bytes, request));
    if (request.has_room()) return TakeRoom(request.room());
    call_.route.release = [&] {
      if (request.has_push()) request.mutable_push()->clear_values();
      GiveRoomBack();
    };
    // A push that waits for a cut must soon make room for those that the cut waits for.
    const absl::Time deadline = call_.deadline;
    if (room_ != nullptr && capacity_.IsCrowded())
      call_.deadline = std::min(deadline, Now() + absl::Milliseconds(500));
    RETURN_IF_ERROR(node_.Exchange(call_, request, reply));
    call_.deadline = deadline;
  }
  std::optional<Watchdog> watchdog;
  Watch(watchdog, context_, capacity_, reply.values().size());
  // After a write has failed, the next read ends the stream.
  messages_.Write(reply);
  GiveRoomBack();
  return absl::OkStatus();
}

absl::Status ExchangeStream::TakeRoom(const v1::ExchangeRequest::Room& wanted) {
  GiveRoomBack();
  const uint64_t bytes = uint64_t{wanted.request_bytes()} + wanted.reply_bytes();
  ASSIGN_OR_RETURN(room_, capacity_.TakeRoom(call_.token, bytes));
  if (room_ == nullptr) return absl::OkStatus();
  room_bytes_ = bytes;
  call_.route.reserve = nullptr;
  call_.route.most_reply_bytes = std::min<size_t>(wanted.reply_bytes(), kMaxMessageBytes);
  return absl::OkStatus();
}

void ExchangeStream::GiveRoomBack() {
  if (room_ == nullptr) return;
  room_ = nullptr;
  room_bytes_ = 0;
  call_.route.reserve = capacity_.ReserveFor(call_.token);
  call_.route.most_reply_bytes = kMaxMessageBytes;
}

}  // namespace paramd
