#ifndef PARAMD_SERVER_SHARD_RESIZE_PARTICIPANT_H_
#define PARAMD_SERVER_SHARD_RESIZE_PARTICIPANT_H_

#include <cstdint>

#include "absl/status/status.h"
#include "server/shard/replayer.h"
#include "server/shard/shard_core.h"

namespace paramd {

// A shard's side of a resize: the leader's steps, and the slots that other shards send. Resizer has
// the whole sequence.
class ResizeParticipant {
 public:
  using Move = v1::PeerRequest::Move;

  ResizeParticipant(ShardCore& shard, Replayer& replayer) : shard_(shard), replayer_(replayer) {}

  // Whether a step only waits. Any other needs a turn for everything.
  static bool OnlyWaits(const Move& move) {
    return move.step() == Move::AWAIT || move.step() == Move::TIDY;
  }
  absl::Status Step(const Move& move);

  // A batch from the shard `sender`. It needs no turn.
  absl::Status TakeSlots(uint32_t sender, const v1::PeerRequest::LogBatch& batch,
                         v1::LogBatchReply& reply) const;

 private:
  absl::Status Expect(const Move& move);
  absl::Status Brief(const Move& move);
  absl::Status TakeEvent(const v1::Event& event) const;

  ShardCore& shard_;
  Replayer& replayer_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_RESIZE_PARTICIPANT_H_
