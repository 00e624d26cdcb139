// One job on one shard: its tensors, its trainers' progress, and the gate that a cut closes.

#ifndef PARAMD_SERVER_JOB_JOB_H_
#define PARAMD_SERVER_JOB_JOB_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/admin.pb.h"
#include "proto/paramd.pb.h"
#include "proto/state.pb.h"
#include "server/job/catalog.h"
#include "server/job/push_message.h"
#include "server/job/traffic.h"
#include "server/job/trainer.h"
#include "server/runtime/options.h"

namespace paramd {

// What all jobs of a shard have in common.
struct JobSettings {
  MemoryBudget* budget = nullptr;
  const OwnedSlots* owned_slots = &OwnedSlots::Whole();
  bool leads = true;
  size_t remembered_trainers = 4096;
  CutLimits limits;
  // Is called, under the job's lock, when a team may need a team change.
  std::function<void()> call_team_monitor = [] {};
};

// Thread-safe. A call that has to wait, for a cut or for other trainers, gives UNAVAILABLE at its
// deadline. job.cc has the pushes and pulls, job_cuts.cc the cuts, job_teams.cc the teams,
// job_edits.cc the claims on edits, job_sinks.cc the copies elsewhere, and job_memory.cc the
// trainers' memory.
class Job {
 public:
  // `settings` must outlive the job.
  Job(std::string name, const JobSettings& settings);

  ~Job();

  const Traffic& traffic() const { return traffic_; }
  // As Cluster.horizon.
  uint64_t horizon() const;
  const std::string& name() const { return name_; }

  absl::Status Push(const v1::PushRequest& request, const Route& route, absl::Time deadline,
                    v1::Values& reply);
  absl::Status Pull(const v1::PullRequest& request, const Route& route, absl::Time deadline,
                    v1::Values& reply);
  absl::Status Describe(const v1::DescribeRequest& request, absl::Time deadline,
                        v1::DescribeResponse& response);

  absl::Status Scan(const v1::ScanRequest& request, absl::Time deadline,
                    v1::ScanResponse& response);

  absl::Status Reserve(const v1::ReserveRequest& request);
  // Gives back the room of trainers that are in no round, and have not pushed for a while.
  void ReleaseIdleRoom();

  // The steps of a cut.
  //
  //   kOpen --Hold--> kHolding --Drain--> kClosed --Release--> kOpen
  //                      `--Release, or expiry--> kOpen
  //
  // Hold lets only begun pushes in, and returns once no other can begin.
  void Hold();
  // Begins the pushes that only other shards have seen. If `finish`, waits for the rest of every
  // begun push. Returns once nothing is changing. Fails if the hold has expired.
  absl::Status Drain(const v1::JobState& begun_elsewhere, bool finish);
  // If `drained` on all shards, the step parameters of whole pushes are no longer needed.
  void Release(bool drained);
  // Whether a LOAD has set step counts since the last cut, which evens them out between the shards.
  bool recounted() const;
  // Refuses everything from now on, and returns once nothing is changing.
  void Stop();

  // Runs `edit` under the job's lock. It returns whether it changed anything.
  void EditCatalog(absl::FunctionRef<bool(Catalog&)> edit);
  // Sorted, with drafts.
  std::vector<Entry> Entries() const;

  uint64_t changes() const;
  v1::JobState State() const;
  // Takes on a saved state. Unless it is `exact`, the shard has crashed since.
  void Resume(const v1::JobState& state, bool exact);
  // For a shard that has crashed: the pushes that its peers have begun are lost with the rest. A
  // trainer that is still sending one is told so.
  void SkipTo(const v1::JobState& begun_elsewhere);

  // Until its next version, no tensor tells a reader that its weights are unchanged.
  void BlurVersions();
  void SetLoss(const v1::Loss& loss);

  // Returns whether the wish needs a team change.
  bool Hear(const v1::HeartbeatRequest& request);
  absl::Status ClaimEdits(const v1::ClaimEditsRequest& request, absl::Time deadline,
                          v1::ClaimEditsResponse& response);
  // Starts all timers afresh, after a time in which trainers could not get through.
  void Forgive();
  // What the teams need, as the team monitor asks every now and then.
  struct Needs {
    bool watching = false;
    // The members that have kept others waiting for too long on this shard.
    std::vector<uint64_t> overdue;
    bool team_change = false;
  };
  // Only the leader `judges`.
  Needs Watch(bool judges);
  // On the leader, within a cut. The team change has no number yet.
  v1::TeamChange Judge(absl::Span<const uint64_t> overdue, const TrainerIds& unfinished);
  // Does nothing if the team change is not new.
  void Follow(const v1::TeamChange& team_change);
  v1::TeamChange team_change() const;
  // Applies the sealed rounds that are whole.
  void StepRounds();
  void DescribeTrainers(v1::ShardStatus& status);

  // A gradient that a round has buffered.
  struct Buffered {
    uint64_t generation;
    std::shared_ptr<Tensor> tensor;
    BufferedGradient::Ptr gradient;
  };
  // The job without its pages.
  v1::StreamHeader Summary(std::vector<Buffered>* buffered = nullptr) const;
  // From now on the sink gets each change. A standby first gets all but the stored pages.
  void Attach(const std::shared_ptr<LogSink>& sink);
  // How far the copy of one tensor has got. It follows the tensor through its alterations.
  struct PageCursor {
    std::string name;
    uint64_t origin = 0;
    uint64_t generation = 0;
    Tensor::Cursor position;
  };
  // Sends the next of those, between two changes. False once the tensor has no more.
  bool SendPage(LogSink& sink, PageCursor& cursor);
  void SendOpenRounds(LogSink& sink);
  // Does what another shard has done. A standby `may_overdraw`, as its pages can be less full.
  absl::Status Replay(const v1::Event& event, bool may_overdraw);
  // The latest pushes of these trainers go without their missing parts.
  void CutShort(absl::Span<const uint64_t> trainers);
  // After the ownership of slots has changed.
  void FollowOwnedSlots();

 private:
  enum class Gate : uint8_t { kOpen, kHolding, kClosed, kStopped };

  Trainer::Position Locate(const v1::PushRequest& request) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Waits until `admits()`, and opens the gate meanwhile if the hold expires.
  absl::Status AwaitGate(absl::FunctionRef<bool()> admits, absl::Time deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status AwaitReadable(absl::Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckLoss(const v1::Caller& caller) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status CheckEpoch(uint64_t epoch) const;
  absl::Status CheckRemembered(const v1::PushRequest& request) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status TakePush(PushMessage& message, const v1::PushRequest& request, absl::Time deadline,
                        v1::Values& reply);
  absl::StatusOr<Trainer::Position> Enter(const v1::PushRequest& request, absl::Time deadline,
                                          PushMessage& message, uint64_t& epoch);
  // Returns whether the push has to wait for other trainers before it reads. An unnumbered push is
  // kept in `unnumbered`.
  absl::StatusOr<bool> Begin(const v1::PushRequest& request, Trainer::Position position,
                             const absl::Status& checked, PushMessage& message,
                             std::optional<OpenPush>& unnumbered);
  // Counts a push that has begun, on each of its tensors.
  void Count(PushId id, const OpenPush& push, Trainer* trainer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Settle(const OpenPush& push) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Settle(Trainer& trainer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // A trainer that has died part way through a push must not hold versions back.
  void SettleSilentPushes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // No more of the trainer's latest push is to come.
  void Close(uint64_t id, Trainer& trainer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // For a push that has ended after its round was sealed.
  void KeepRecord(uint64_t id, const Trainer& trainer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Brings the charge for the trainers' progress in line, after a change to many of them.
  void RecountProgress() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Has the trainer begin a push, and charges for remembering it.
  void BeginPush(Trainer& trainer, uint64_t sequence, OpenPush push)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ChargeProgress(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void LimitRecords(OpenPush& push) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Whether a team has yet to let go of the trainer's last whole push.
  bool IsHeld(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void FinishPart(const v1::PushRequest& request, PushMessage& message, const v1::Values& reply)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void EndPart(uint64_t id, Trainer& trainer, bool last, const v1::Values& reply)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void LogBegin(uint64_t id, const Trainer& trainer);
  // Waits until no team holds the trainer back.
  absl::Status AwaitTeams(const v1::PushRequest& request, absl::Time deadline, PushMessage& message,
                          v1::Values& reply) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status AwaitVersions(const v1::PullRequest& request, absl::Time deadline, v1::Values& reply)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // It lets go of the lock meanwhile.
  void StepRounds(absl::Span<const uint64_t> generations) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // The entry is null if it has gone.
  void EndRound(Entry* entry, const Round& round, Round::Result result)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Obey(const v1::TeamChange& team_change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::string WaitsFor(const Team& team) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  void BeginFor(const v1::TrainerProgress& progress) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Takes the push for done, without applying it.
  void Skip(const v1::TrainerProgress& progress, bool missed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AwaitOpenPushes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AwaitZero(const int& count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  void SendBuffered(LogSink& sink, const std::vector<Buffered>& buffered);
  void EndPushes(absl::Span<const uint64_t> trainers) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void TakeState(const v1::StreamHeader& state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status ReplayPage(const v1::Event::Page& page, Tensor& tensor);
  absl::Status ReplayData(const v1::Event& event, bool may_overdraw);
  absl::Status ReplayProgress(const v1::Event& event);

  const std::string name_;
  const JobSettings& settings_;
  TrainerMemory& memory_;
  Traffic traffic_;
  ChangeLog log_{name_};

  mutable Mutex mu_;
  Catalog catalog_ ABSL_GUARDED_BY(mu_);
  Trainers trainers_ ABSL_GUARDED_BY(mu_);
  uint64_t progress_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  v1::TeamChange team_change_ ABSL_GUARDED_BY(mu_);
  absl::Time last_sweep_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  absl::Time forgiven_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  v1::Loss loss_ ABSL_GUARDED_BY(mu_);
  uint64_t changes_ ABSL_GUARDED_BY(mu_);
  bool recounted_ ABSL_GUARDED_BY(mu_) = false;

  Gate gate_ ABSL_GUARDED_BY(mu_) = Gate::kOpen;
  absl::Time hold_expiry_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  // Messages past the gate, those of them that may yet begin a push, and their trainers.
  int inside_ ABSL_GUARDED_BY(mu_) = 0;
  int beginning_ ABSL_GUARDED_BY(mu_) = 0;
  absl::flat_hash_set<uint64_t> busy_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_JOB_H_
