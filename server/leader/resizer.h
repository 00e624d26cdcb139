#ifndef PARAMD_SERVER_LEADER_RESIZER_H_
#define PARAMD_SERVER_LEADER_RESIZER_H_

#include <atomic>

#include "proto/admin.pb.h"
#include "server/leader/coordinator.h"
#include "server/leader/snapshots.h"
#include "server/membership/pool.h"
#include "server/shard/shard.h"

namespace paramd {

// The leader's side of a resize. Thread-safe.
//
// The new shards get seats, and slots are copied while training goes on. Then, within a cut, the
// rest is handed over, and one compare-and-swap gives the map the new placement. Whether it has or
// not, a rejoin cut brings every shard in line with the map, which finishes the resize or rolls
// it back. Any leader can run that.
class Resizer {
 public:
  Resizer(Pool& pool, Shard& shard, Coordinator& coordinator, Snapshots& snapshots,
          const Notification& halted)
      : pool_(pool),
        shard_(shard),
        coordinator_(coordinator),
        snapshots_(snapshots),
        halted_(halted) {}

  absl::Status Resize(const v1::ResizeRequest& request, absl::Time deadline, v1::ResizePlan& plan);

  // The id of the resize under way, or 0.
  uint64_t running() const { return id_; }

 private:
  using Move = v1::PeerRequest::Move;

  // Gives `map` the seats and the resize.
  absl::Status Plan(uint32_t shards, const Processes& processes, v1::ClusterMap& map,
                    v1::ResizePlan& plan) const;
  absl::Status Run(uint32_t shards, absl::Time deadline, v1::ResizePlan& plan);
  // Which shards take a step: those from before the resize, those that it adds, or both.
  enum class Audience : uint8_t { kOld, kNew, kAll };
  absl::Status Tell(Move::Step step, Audience audience, Move move = {});
  Move Briefing(bool with_seed);
  absl::Status Begin(uint32_t shards, v1::ResizePlan& plan);
  absl::Status Copy();
  absl::Status CheckRunning() const;
  // Within the cut.
  absl::Status HandOver(const Drained& drained);
  absl::Status Commit();

  Pool& pool_;
  Shard& shard_;
  Coordinator& coordinator_;
  Snapshots& snapshots_;
  const Notification& halted_;

  std::atomic<uint64_t> id_ = 0;
  // Of the resize under way.
  v1::Placement target_;
  uint32_t shards_before_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_RESIZER_H_
