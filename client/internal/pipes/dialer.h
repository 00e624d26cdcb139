#ifndef PARAMD_CLIENT_INTERNAL_PIPES_DIALER_H_
#define PARAMD_CLIENT_INTERNAL_PIPES_DIALER_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "proto/net/network.h"

namespace paramd::internal {

class Pipe;
class Session;
struct Map;

// How a client reaches the shards: by channels for unary calls, and by pipes for pushes and pulls.
// Thread-safe.
class Dialer {
 public:
  virtual ~Dialer() = default;

  // With gRPC, sockets and shared memory.
  static Dialer& Real();

  virtual Network& network() = 0;

  // The fastest pipe that the shard and the session's options allow.
  virtual absl::StatusOr<std::unique_ptr<Pipe>> OpenPipe(Session& session,
                                                         const std::shared_ptr<const Map>& map,
                                                         uint32_t shard, absl::Time deadline) = 0;
  // Returns once one of these pipes, which it has opened, may be able to advance, or at `until`.
  virtual void AwaitPipes(absl::Span<const Pipe* const> pipes, absl::Time until) = 0;
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_PIPES_DIALER_H_
