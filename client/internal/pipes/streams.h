#ifndef PARAMD_CLIENT_INTERNAL_PIPES_STREAMS_H_
#define PARAMD_CLIENT_INTERNAL_PIPES_STREAMS_H_

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/internal/cluster/session.h"
#include "client/internal/pipes/exchange.h"
#include "client/internal/pipes/pipe.h"

namespace paramd::internal {

// A long-lived pipe to each shard, all driven by the calling thread. Not thread-safe.
class Streams {
 public:
  explicit Streams(Session& session)
      : session_(session), map_(session.map()), pipes_(map_->shards()) {}

  // Sends every message that is not yet answered, to all shards at once, and again after a broken
  // connection. A refusal ends only that shard's part, and is returned rather than
  // DEADLINE_EXCEEDED. It gives Resized() once the map has other slots. On return nothing uses the
  // operands or the outputs.
  absl::Status Run(Exchange& exchange, absl::Time deadline);

  size_t shards() const { return pipes_.size(); }
  // Whether every shard that it is connected to shares memory with it, and there is one.
  bool all_local() const;

 private:
  struct Attempt;

  // Returns whether anything happened.
  bool Advance(Attempt& attempt, absl::Time deadline);

  // Drops the pipes to shards that are elsewhere by now, and has their attempts start again.
  void FollowMap(absl::Span<Attempt> attempts);

  Session& session_;
  MapPtr map_;
  // Null where there is no connection.
  std::vector<std::unique_ptr<Pipe>> pipes_;
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_PIPES_STREAMS_H_
