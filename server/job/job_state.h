#ifndef PARAMD_SERVER_JOB_JOB_STATE_H_
#define PARAMD_SERVER_JOB_JOB_STATE_H_

#include <cstdint>
#include <functional>
#include <string_view>

#include "absl/status/status.h"
#include "proto/base/environment.h"
#include "server/job/catalog.h"
#include "server/job/events.h"
#include "server/job/round.h"
#include "server/job/team.h"
#include "server/job/traffic.h"
#include "server/job/trainer.h"
#include "server/log/change_log.h"
#include "server/store/owned_slots.h"
#include "server/store/trainer_memory.h"

namespace paramd {

// A job's bookkeeping on one shard: its catalog with the counters and teams, and how far each
// trainer's pushes are. It is one state machine for a primary and a standby. A primary decides on
// an event and applies it, which also logs it, and a standby applies what it reads from the log.
//
// Not thread-safe. Each Apply needs a transaction of the log.
class JobState {
 public:
  // `on_team_news` is called when the leader may have to change a team, or make a cut.
  JobState(ChangeLog& log, TrainerMemory& memory, const OwnedSlots& slots, Traffic& traffic,
           const std::function<void()>& on_team_news);
  ~JobState() { memory_.Return(charged_bytes_); }

  // The tensors come and go as the ledger says, and not by events of the job's own.
  Catalog& catalog() { return catalog_; }
  bool is_empty() const { return catalog_.empty(); }
  // Callers change only the fields that Trainer calls local.
  Trainers& trainers() { return trainers_; }
  Trainer* FindTrainer(uint64_t id);
  // Null unless the tensor exists and has a team.
  Team* FindTeam(uint64_t generation);
  // The latest that has been applied.
  const v1::TeamChange& team_change() const { return team_change_; }

  // As Cluster.horizon.
  uint64_t horizon() const { return team_change_.horizon(); }

  // Rises with each change that a snapshot would show.
  uint64_t changes() const { return changes_; }
  void CountChange() { ++changes_; }
  // Whether a LOAD has set step counts since the last cut, which evens them out between the shards.
  bool recounted() const { return recounted_; }

  // Does nothing if the push has begun here already.
  void Apply(PushBegun event);
  void Apply(const PartApplied& event);
  void Apply(PushAbandoned event);
  void Apply(const RoundStepped& event);
  void Apply(const v1::Event::Marks& event);
  void Apply(const v1::TeamChange& event);
  // A push without a trainer is one message, and nothing is remembered of it.
  void BeginUnnumbered(const OpenPush& push);
  // Its changes are in the weights, so a read has the versions that it has counted.
  void Settle(const OpenPush& push);

  // Applies an event of the log. FAILED_PRECONDITION if it cannot follow from this state.
  absl::Status Replay(const v1::Event& event);

  // The trainers' part of the state, without the job's name.
  v1::JobState Export() const;
  void Import(const v1::JobState& state);
  // For a shard that has crashed: takes a push for done without applying it, since it is lost with
  // the rest. A trainer that is still sending one that has been `missed` is told so.
  void Skip(const v1::TrainerProgress& progress, bool missed);

 private:
  // Counts a push that has begun on each of its tensors. `trainer` is null if it has none.
  void Count(PushId id, const OpenPush& push, Trainer* trainer);
  void Settle(Trainer& trainer);
  // No more of the trainer's latest push is to come.
  void Close(uint64_t id, Trainer& trainer);
  // For a push that has ended after its round was sealed.
  void KeepRecord(uint64_t id, const Trainer& trainer);
  void Forget(const v1::TeamChange& change);
  // Sets what the job is charged for remembering its trainers' pushes.
  void Charge(uint64_t bytes);
  void ChargeAfresh();

  ChangeLog& log_;
  TrainerMemory& memory_;
  const OwnedSlots& slots_;
  Traffic& traffic_;
  const std::function<void()>& on_team_news_;

  Catalog catalog_;
  Trainers trainers_;
  v1::TeamChange team_change_;
  // It starts anywhere, so that no count from before a crash comes up again.
  uint64_t changes_ = RandomId();
  bool recounted_ = false;
  uint64_t charged_bytes_ = 0;
};

// The FAILED_PRECONDITION for an event that a copy of the shard cannot apply.
absl::Status DoesNotFit(std::string_view what);

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_JOB_STATE_H_
