// The events that change a job's bookkeeping. Each says what has happened, and leaves nothing to
// decide. A primary makes them without protobuf, which is needed only if there is a standby. The
// rare events, v1::Event::Marks and v1::TeamChange, need no struct of their own.

#ifndef PARAMD_SERVER_JOB_EVENTS_H_
#define PARAMD_SERVER_JOB_EVENTS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/job/round.h"
#include "server/job/trainer.h"

namespace paramd {

// A trainer's numbered push begins, and counts on each of its tensors.
struct PushBegun {
  static PushBegun FromProto(const v1::TrainerProgress& progress);
  void ToProto(v1::TrainerProgress& progress) const;

  PushId id;
  std::string trainer_name;
  // Nothing for a push that a cut has found whole on every shard, and that only has to be known.
  std::optional<OpenPush> push;
};

// One message of a trainer's open push has been applied.
struct PartApplied {
  static PartApplied FromProto(const v1::Event::Part& part);

  uint64_t trainer = 0;
  bool last = false;
  // New rows that did not fit in memory.
  uint64_t rows_skipped = 0;
  // The generations of the tensors whose rounds have gone on without this push.
  std::vector<uint64_t> discarded;
};

// A trainer goes on to its next push, because the rest of its open one was refused.
struct PushAbandoned {
  uint64_t trainer = 0;
};

// A tensor's oldest sealed round has been written to its weights.
struct RoundStepped {
  uint64_t generation = 0;
  const Round& round;
  Round::Result result;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_EVENTS_H_
