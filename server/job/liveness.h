#ifndef PARAMD_SERVER_JOB_LIVENESS_H_
#define PARAMD_SERVER_JOB_LIVENESS_H_

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "absl/types/span.h"
#include "server/job/job_core.h"
#include "server/job/team.h"

namespace paramd {

// Watches whether a job's trainers are alive and keep up, and proposes what to do about those that
// are not. Its times are local to the process, so only the leader's proposals count. Thread-safe.
class Liveness {
 public:
  explicit Liveness(JobCore& core) : core_(core) {}

  // Returns whether the trainer's wish needs a team change.
  bool Hear(const v1::HeartbeatRequest& request);
  // Has the trainers of this name, which a launcher has seen die, leave. False if there is none.
  bool HearOfDeath(const std::string& name);
  // Starts all timers afresh, after a time in which trainers could not get through.
  void Forgive();

  // A trainer that has died part way through a push must not hold versions back. Every call runs
  // this first, and it does nothing for most of them.
  void SettleSilentPushes(absl::Time now);

  // What the teams need, as the team monitor asks every now and then.
  struct Needs {
    // Some team has a participant, and so has to be asked again.
    bool watching = false;
    // The members that have kept others waiting for too long on this shard.
    std::vector<uint64_t> overdue;
    bool team_change = false;
  };
  Needs Watch();

  // On the leader. The change has no number yet, and is empty if there is nothing to do.
  v1::TeamChange Propose(absl::Span<const uint64_t> overdue, const TrainerIds& unfinished);

  void Describe(v1::ShardStatus& status);

 private:
  JobCore& core_;
  absl::Time forgiven_ ABSL_GUARDED_BY(core_.mu) = absl::InfinitePast();
  // In microseconds, so that calls can read it without the mutex.
  std::atomic<int64_t> swept_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_LIVENESS_H_
