#ifndef PARAMD_SERVER_CLUSTER_MOVER_H_
#define PARAMD_SERVER_CLUSTER_MOVER_H_

#include <map>
#include <memory>

#include "server/cluster/follower.h"
#include "server/cluster/journal.h"
#include "server/cluster/roster.h"
#include "server/training/jobs.h"

namespace paramd {

// One shard's part in one resize: the journals that take its slots elsewhere, and the followers
// that bring others here. Thread-safe once Start has returned.
class Mover {
 public:
  Mover(const v1::PeerRequest::Move& move, const v1::Placement& present, uint32_t shard,
        const Follower::Replay& replay);
  ~Mover() { Close(); }

  uint64_t id() const { return id_; }

  // No job may be added meanwhile.
  void Start(Jobs& jobs, const Roster& roster, Progress& progress);
  // Waits until the other shards have the stored pages.
  absl::Status Await();
  // With the jobs closed: waits until those shards, and their standbys, have everything.
  absl::Status HandOver(absl::Span<Job* const> jobs);

  absl::Status Take(uint32_t sender, const v1::PeerRequest::Follow& follow,
                    v1::PeerResponse& response);

  // Fails the journals. It can be called at any time.
  void Interrupt();
  // Also returns only once nothing comes or goes.
  void Close();

 private:
  struct Outflow {
    SlotSet slots;
    std::string label;
    std::shared_ptr<Journal> journal;
  };

  absl::Status Flush(absl::Time deadline);

  const uint64_t id_;
  // Guards the making of journals against Interrupt.
  Mutex mu_;
  // By shard.
  std::map<uint32_t, Outflow> outflows_;
  std::map<uint32_t, Follower> inflows_;
  Task copy_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CLUSTER_MOVER_H_
