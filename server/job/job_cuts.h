#ifndef PARAMD_SERVER_JOB_JOB_CUTS_H_
#define PARAMD_SERVER_JOB_JOB_CUTS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "server/job/job_core.h"
#include "server/job/rounds.h"

namespace paramd {

// One job's side of a cut on one shard: Hold, Drain, whatever the leader decides, and Release.
// Thread-safe.
class JobCuts {
 public:
  JobCuts(JobCore& core, Rounds& rounds) : core_(core), rounds_(rounds) {}

  // Returns once no further push can begin.
  void Hold();
  // Begins the pushes that only other shards have seen. If it is to `finish`, it waits for the rest
  // of every push that has begun. Returns once nothing is changing. Fails if the hold has expired.
  absl::Status Drain(const v1::JobState& begun_elsewhere, bool finish);
  // `drained` tells that every shard has drained.
  void Release(bool drained);
  // Refuses everything from now on, and returns once nothing is changing.
  void Stop();

  // For a shard that has crashed: the pushes that its peers have begun are lost with the rest.
  void SkipTo(const v1::JobState& begun_elsewhere);
  // Does nothing if the change is not new.
  void ChangeTeams(const v1::TeamChange& change);
  // The latest pushes of these trainers go without their missing parts.
  void CutShort(absl::Span<const uint64_t> trainers);

 private:
  void CatchUp(const v1::TrainerProgress& progress);
  // Returns those that it has given up on.
  v1::Event::Marks AwaitOpenPushes();
  // Unless the job has stopped, and its state may have been handed over.
  void Mark(const v1::Event::Marks& marks);

  JobCore& core_;
  Rounds& rounds_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_JOB_CUTS_H_
