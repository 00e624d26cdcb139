// The trainers of one SYNC or BOUNDED tensor, as one shard sees them.
//
// Shards agree without a word between them, because a team changes in only two ways. One is a push
// that begins, and every shard begins the same pushes before a cut; their order makes no
// difference. The other is a team change, which all apply at the same cut.
//
//   first push --> JOINING --team change--> MEMBER --team change--> PAUSED --push--> JOINING
//
//   open round --all have begun, or a team change--> sealed --all data is here--> applied

#ifndef PARAMD_SERVER_JOB_TEAM_H_
#define PARAMD_SERVER_JOB_TEAM_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/time/time.h"
#include "proto/state.pb.h"
#include "server/job/round.h"
#include "server/job/step_counters.h"

namespace paramd {

using TrainerIds = absl::btree_set<uint64_t>;

// Not thread-safe.
class Team {
 public:
  using Participant = v1::TeamState::Participant;

  // A v1::TeamChange, as it concerns this team.
  struct Change {
    const TrainerIds& gone;
    const TrainerIds& paused;
    const TrainerIds& unfinished;
    const TrainerIds& abandoned;
    bool admit = false;
    bool close = false;

    bool Removes(uint64_t trainer) const {
      return gone.contains(trainer) || paused.contains(trainer);
    }
  };

  explicit Team(v1::Mode mode) : mode_(std::move(mode)) {}

  const v1::Mode& mode() const { return mode_; }
  bool is_sync() const { return mode_.kind() == v1::Mode::SYNC; }
  const std::map<uint64_t, Participant>& participants() const { return participants_; }

  // A push begins. False if its gradient is late, and so discarded.
  bool Begin(const v1::TeamState::Contribution& terms, uint32_t trainers, StepCounters& counters);
  // Where its data goes. Null if the round has gone on without the rest of it.
  Contribution* Unfinished(PushId push);
  void Finish(PushId push);

  // The oldest sealed round, if it is whole and nobody has taken it. Call Applied afterwards.
  std::shared_ptr<const Round> TakeReady();
  void Applied(StepCounters& counters);

  // Returns the trainers whose gradient it has discarded.
  std::vector<uint64_t> Apply(const Change& change, StepCounters& counters);

  // Whether the trainer has to wait.
  bool Holds(uint64_t trainer) const;
  // The members that others are waiting for.
  std::vector<uint64_t> Blockers() const;
  uint64_t LagOf(const Participant& participant) const;
  // How many trainers have yet to come before the joining ones are let in.
  size_t Missing() const;
  size_t joining() const { return joining_; }
  bool HasQuorum(const TrainerIds& unfinished) const;
  bool HasMember(uint64_t trainer) const;
  bool InOpenRound(PushId push) const;
  // Whether it holds a gradient that has yet to be applied.
  bool has_contributions() const;
  bool has_sealed() const { return !sealed_.empty(); }

  // For how long trainers have been waiting for the same thing, as far as the calls can tell.
  absl::Duration Waited(absl::Time now);
  void ForgetWait() { waiting_since_ = absl::InfiniteFuture(); }

  // Without data, unless `gradients` is given.
  void Save(v1::TeamState& state, std::vector<BufferedGradient::Ptr>* gradients = nullptr) const;
  // Adds the contributions and participants that it lacks. The parts of a snapshot each have some.
  void Merge(const v1::TeamState& state);
  // Gives loaded data to its contribution.
  void Attach(BufferedGradient::Ptr gradient);
  // Drops the data that is not in `slots`.
  void KeepOnly(const Tensor& tensor, const SlotSet& slots);
  // Its trainers have not come back with it. Unless it `keeps_contributions`, the open round is
  // dropped.
  void Orphan(bool keeps_contributions, StepCounters& counters);
  // For a shard that has crashed: takes on a healthy peer's team, whose data it has lost.
  void Conform(const v1::TeamState& state, StepCounters& counters);

 private:
  Contribution* Find(PushId push);
  void Admit(std::vector<uint64_t>& discarded);
  void Seal(StepCounters& counters);
  void EndSealedContributions(const Change& change, std::vector<uint64_t>& discarded);
  void FindFloor();
  void Recount();

  const v1::Mode mode_;
  // By trainer.
  std::map<uint64_t, Participant> participants_;
  std::map<uint64_t, Contribution> open_;
  std::deque<std::shared_ptr<Round>> sealed_;
  bool applying_ = false;

  // These follow from the above.
  size_t joining_ = 0;
  size_t members_to_come_ = 0;
  // The whole pushes of the slowest member.
  uint64_t floor_ = 0;
  // The fewest pushes that any member has begun, as of the last team change.
  uint64_t slowest_ = 0;
  TrainerIds in_sealed_;

  absl::Time waiting_since_ = absl::InfiniteFuture();
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_TEAM_H_
