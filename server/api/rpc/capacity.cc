#include "server/api/rpc/capacity.h"

#include <utility>

#include "proto/base/environment.h"
#include "proto/limits.h"

namespace paramd {
namespace {

// So many are never refused for memory, so that a full shard can still be read and cleaned up.
constexpr uint32_t kCertainSeats = 8;

}  // namespace

absl::StatusOr<Throttle::Lease> Capacity::TakeConnection(const TokenDigest& token, uint64_t bytes) {
  Throttle::Lease thread = streams_.Take(token, 1, absl::InfinitePast());
  if (thread == nullptr)
    return absl::UnavailableError("the token has half of the shard's --max-connections in use");
  using Reach = MemoryBudget::Reach;
  if (!memory_.TryTake(bytes, seated_ < kCertainSeats ? Reach::kAny : Reach::kOverdraft))
    return absl::UnavailableError(memory_.Refusal("a trainer's connection", bytes).message());
  ++seated_;
  return Throttle::Lease(this, [bytes, thread = std::move(thread)](Capacity* self) {
    self->memory_.Return(bytes);
    --self->seated_;
  });
}

absl::StatusOr<Throttle::Lease> Capacity::TakeRoom(const TokenDigest& token, uint64_t bytes) {
  if (bytes <= kFreeMessageBytes) return nullptr;
  if (Throttle::Lease room = messages_.Take(token, bytes, Now() + kMessageTime)) return room;
  return absl::UnavailableError("the shard has no room for more messages just now");
}

bool Capacity::CountShared(uint64_t before, uint64_t now) {
  if (now != before) shared_bytes_ += now - before;
  // Only half of what is free, because tables can grow while a pipe is idle.
  return memory_.HasRoomFor(absl::uint128(shared_bytes_.load()) * 2);
}

std::function<Throttle::Lease(size_t)> Capacity::ReserveFor(const TokenDigest& token) {
  // It must not wait for long: a cut may be waiting for this message.
  return [this, token](size_t size) {
    return size <= kFreeMessageBytes ? Throttle::Lease(this, [](void* /*none*/) {})
                                     : messages_.Take(token, size, Now() + absl::Milliseconds(500));
  };
}

}  // namespace paramd
