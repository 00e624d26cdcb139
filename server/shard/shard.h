// One shard: it serves trainers, and does what the leader asks.

#ifndef PARAMD_SERVER_SHARD_SHARD_H_
#define PARAMD_SERVER_SHARD_SHARD_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/admin.pb.h"
#include "proto/peer.pb.h"
#include "server/checkpoint/archive.h"
#include "server/checkpoint/ledger_file.h"
#include "server/checkpoint/progress.h"
#include "server/checkpoint/recovery.h"
#include "server/checkpoint/saver.h"
#include "server/job/jobs.h"
#include "server/runtime/options.h"
#include "server/runtime/runtime.h"
#include "server/shard/catalog_reconciler.h"
#include "server/shard/slot_collector.h"
#include "server/shard/slot_migration.h"
#include "server/store/memory.h"

namespace paramd {

// Thread-safe.
//
//   STANDBY --Promote--> JOINING --the leader's rejoin cut--> SERVING --Stop--> STOPPING
//
// A shard loads its state when the leader first sends the ledger, and serves only after a cut in
// which it has caught up with its peers. A standby, and a shard that a resize adds, are seeded by
// other shards instead: shard_copies.cc has that.
class Shard {
 public:
  // Reads only the ledger, of a data directory that has been inspected. `options` and `peers` must
  // outlive the shard.
  static absl::StatusOr<std::unique_ptr<Shard>> Open(const NodeOptions& options, Runtime& runtime,
                                                     const PeerClients& peers, bool standby);
  ~Shard() { Retire(); }
  // What a data directory holds.
  struct Contents {
    // 0 for a new directory.
    uint64_t cluster = 0;
    std::optional<v1::StoredCopy> stored;
  };
  // Checks a data directory, and tidies it.
  static absl::StatusOr<Contents> Inspect(const NodeOptions& options, Runtime& runtime);

  // Waits until the shard serves. The error says what it is waiting for.
  absl::Status AwaitServing(absl::Time deadline) const;
  // Sets what that error says.
  void SetObstacle(absl::Status obstacle);

  // Returns once the shard is joining, or has waited too long for the end of a cut. False if it is
  // stopping.
  bool AwaitNeedForLeader() const;
  bool NeedsRejoin() const;

  JobPtr job(std::string_view name) { return jobs_.Find(name); }
  std::vector<JobPtr> jobs() { return jobs_.All(); }
  // Rings when a team may need a team change.
  Wakeup& wakeup() { return wakeup_; }
  Problems& problems() { return runtime_.problems; }
  MemoryBudget& budget() { return budget_; }
  Progress& progress() { return progress_; }
  const Archive& archive() const { return archive_; }
  LedgerFile& ledger_file() { return ledger_file_; }
  void ReadLedger(absl::FunctionRef<void(const v1::Ledger&)> read) const;
  v1::ShardStatus Status(const std::string& job);
  // RESOURCE_EXHAUSTED if the disk could not take the state that a stop writes.
  absl::Status CheckRoomForStop() const;

  // Answers any request of the leader.
  absl::Status Handle(const v1::PeerRequest& request, v1::PeerResponse& response);

  // To the standby, if there is or was one.
  std::shared_ptr<LogShipper> shipper() const;
  // As LogShipper::Confirm. Nothing that the shard has done may be answered for without it.
  absl::Status Confirm(absl::Time deadline) const;
  // Whether it serves, or is being filled by a resize.
  bool WantsStandby() const;
  // That, or else it has the whole shard without serving it, and could pass it on.
  bool CanSeed() const { return WantsStandby() || whole_; }
  // Starts the log shipper with all but the stored pages. False if this is not the moment.
  bool TryToAttach(const std::shared_ptr<LogShipper>& standby);
  // After Interrupt: returns whether the standby has everything, and knows that it is to take over.
  bool HandOver();

  bool is_standby() const { return standby_; }
  absl::Status Replay(const v1::Event& event);
  void Promote();

  // Refuses new work and ends long work early.
  void Interrupt();
  // Then waits for what is left, and writes the shard's state if it has served. Needs no peer.
  absl::Status Shutdown();
  // Or else only waits for what is left. The data directory is then free for another shard.
  void Retire();

 private:
  using Request = v1::PeerRequest;

  Shard(const NodeOptions& options, Runtime& runtime, const PeerClients& peers, bool standby);

  absl::Status Control(const Request& request, v1::PeerResponse& response);
  absl::Status Report(const Request::Report& report, v1::PeerResponse& response);
  absl::Status Adopt(const Request::Adopt& adopt, v1::PeerResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status AdoptLedger(const Request::Adopt& adopt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  void Hold(const Request::Hold& hold, v1::PeerResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Drain(const Request::Drain& drain, v1::PeerResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Act(const Request::Act& act, v1::PeerResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  void TakeCounts(const v1::TensorState& counts, bool crashed);
  absl::Status StartServing() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Verify(const Request::Verify& verify, v1::PeerResponse& response);
  // Refuses a leader that has been replaced.
  absl::Status CheckTerm(uint64_t term) const;
  absl::Status BackUp(const Request::BackUp& request, v1::PeerResponse& response);
  // For work that can wait until the disk is mended.
  void LogDiskError(std::string_view what, const absl::Status& status) const;
  Saver::Extent Extent(const SlotSet& slots) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);

  // Tells the standby, if there is one. It comes before the deed, and so before any push that
  // builds on it.
  void Log(absl::FunctionRef<void(v1::Event&)> fill) const;
  absl::Status ReplayLocked(const v1::Event& event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status TakeSeed(const v1::Event::Seed& seed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status ReplayAdopt(const Request::Adopt& adopt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);

  std::shared_ptr<SlotMigration> migration() const;
  absl::Status Move(const Request::Move& move, uint64_t term);
  absl::Status Expect(const Request::Move& move) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status MoveLocked(const Request::Move& move, SlotMigration& present)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status TakeSlots(const Request& request, v1::PeerResponse& response) const;
  // Holds these beside the slots that it serves.
  absl::Status HoldSlots(const SlotSet& slots, bool complete)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  void EndMove();
  // Serves its slots of the placement, and frees the others in the background.
  absl::Status Place(const v1::Placement& placement) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);

  v1::Ledger CopyLedger() const;
  uint64_t LedgerVersion() const;
  void SetPrepared(absl::Time since);

  const NodeOptions& options_;
  const PeerClients& peers_;
  Runtime& runtime_;
  OwnedSlots owned_slots_;
  MemoryBudget& budget_;
  Progress progress_;
  Wakeup wakeup_;
  Jobs jobs_;
  const Archive archive_;
  const Recovery recovery_;
  LedgerFile ledger_file_;
  Saver saver_;
  SlotCollector collector_;

  // Held through each step of the leader's, however long it takes.
  Mutex control_ ABSL_ACQUIRED_BEFORE(mu_);
  CatalogReconciler reconciler_ ABSL_GUARDED_BY(control_);
  // The jobs of the latest cut.
  std::vector<JobPtr> held_ ABSL_GUARDED_BY(control_);
  Request::RequestCase last_step_ ABSL_GUARDED_BY(control_) = Request::REQUEST_NOT_SET;
  absl::Time held_since_ ABSL_GUARDED_BY(control_);
  bool has_served_ ABSL_GUARDED_BY(control_) = false;
  v1::Placement placement_ ABSL_GUARDED_BY(control_);
  // Its state has come from other shards.
  bool seeded_ ABSL_GUARDED_BY(control_) = false;
  // Of a standby: the generations of drafts that did not fit.
  absl::flat_hash_set<uint64_t> missed_drafts_ ABSL_GUARDED_BY(control_);
  // These change under control_. A `complete_` shard has handed over, and waits for a placement.
  std::atomic<bool> complete_ = false;
  std::atomic<uint64_t> term_ = 0;
  std::atomic<uint64_t> serial_ = 0;
  std::atomic<bool> standby_;
  std::atomic<bool> has_shipper_ = false;
  // It has served, or has taken over.
  std::atomic<bool> whole_ = false;

  mutable Mutex mu_;
  std::atomic<v1::ShardStatus::State> state_;  // Changed under mu_.
  absl::Status obstacle_ ABSL_GUARDED_BY(mu_) = absl::UnavailableError("it is loading its state");
  // Since when the shard has needed a word from the leader to go on.
  absl::Time prepared_since_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  v1::Ledger ledger_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<LogShipper> shipper_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<SlotMigration> migration_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_SHARD_H_
