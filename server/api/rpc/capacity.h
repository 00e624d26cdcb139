#ifndef PARAMD_SERVER_API_RPC_CAPACITY_H_
#define PARAMD_SERVER_API_RPC_CAPACITY_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/api/rpc/throttle.h"
#include "server/store/memory.h"

namespace paramd {

// The threads and the memory that all connections share. Thread-safe.
class Capacity {
 public:
  // How long a client may take over one message, while the message takes room from others.
  static constexpr absl::Duration kMessageTime = absl::Seconds(30);

  Capacity(MemoryBudget& memory, uint64_t message_bytes, uint32_t streams)
      : memory_(memory), messages_(message_bytes), streams_(streams) {}

  // A place for a pipe or a stream, which has a thread and `bytes` of buffers while it lasts.
  absl::StatusOr<Throttle::Lease> TakeConnection(const TokenDigest& token, uint64_t bytes);

  // Room for a message that has yet to be read, and for its reply. Messages that wait for room stay
  // with their senders. Null if the message is so small that it needs none.
  absl::StatusOr<Throttle::Lease> TakeRoom(const TokenDigest& token, uint64_t bytes);
  // For Route::reserve.
  std::function<Throttle::Lease(size_t size)> ReserveFor(const TokenDigest& token);
  // Whether room is so short that a slow message must not keep it for long.
  bool IsCrowded() const { return messages_.IsCrowded(); }

  // Counts a pipe's resident shared memory, which has gone from `before` to `now`. Returns whether
  // all pipes together may keep theirs: it is the trainers' memory, but it adds to this process's
  // size.
  bool CountShared(uint64_t before, uint64_t now);

 private:
  MemoryBudget& memory_;
  Throttle messages_;
  Throttle streams_;
  std::atomic<uint32_t> seated_ = 0;
  std::atomic<uint64_t> shared_bytes_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_API_RPC_CAPACITY_H_
