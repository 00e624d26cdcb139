// A shard as a primary with a standby, as that standby, and as a party to a resize.

#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"
#include "proto/limits.h"
#include "server/membership/placements.h"
#include "server/shard/shard.h"

namespace paramd {
namespace {

using State = v1::ShardStatus;

void Describe(const SlotSet& held, bool complete, v1::Event& event) {
  const std::vector<uint32_t> runs = RunsOf(held);
  event.mutable_holding()->mutable_slot_runs()->Assign(runs.begin(), runs.end());
  event.mutable_holding()->set_complete(complete);
}

}  // namespace

std::shared_ptr<LogShipper> Shard::shipper() const {
  if (!has_shipper_) return nullptr;
  const ReaderMutexLock lock(mu_);
  return shipper_;
}

std::shared_ptr<SlotMigration> Shard::migration() const {
  const ReaderMutexLock lock(mu_);
  return migration_;
}

void Shard::Log(absl::FunctionRef<void(v1::Event&)> fill) const {
  const std::shared_ptr<LogShipper> standby = shipper();
  if (standby == nullptr || standby->closed()) return;
  v1::Event event;
  fill(event);
  standby->Append(std::move(event));
}

absl::Status Shard::Confirm(absl::Time deadline) const {
  const std::shared_ptr<LogShipper> standby = shipper();
  return standby == nullptr ? absl::OkStatus() : standby->Confirm(deadline);
}

bool Shard::WantsStandby() const {
  return state_ == State::SERVING || (state_ == State::JOINING && migration() != nullptr);
}

bool Shard::TryToAttach(const std::shared_ptr<LogShipper>& standby) {
  if (!control_.try_lock()) return false;
  const bool ready = CanSeed() && reconciler_.crashed().empty();
  if (ready) {
    {
      const MutexLock lock(mu_);
      shipper_ = standby;
      has_shipper_ = true;
    }
    Log([&](v1::Event& event) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      *event.mutable_seed()->mutable_ledger() = CopyLedger();
      *event.mutable_seed()->mutable_placement() = placement_;
    });
    Log([&](v1::Event& event) { Describe(owned_slots_.held(), complete_, event); });
    jobs_.Attach(standby);
  }
  control_.unlock();
  return ready;
}

bool Shard::HandOver() {
  const std::shared_ptr<LogShipper> standby = shipper();
  if (standby == nullptr || !standby->required()) return false;
  Retire();
  Log([](v1::Event& event) { event.set_handover(true); });
  return standby->Flush(Now() + absl::Seconds(2)).ok();
}

void Shard::Promote() {
  // The last primary may have shown a reader some of a push that this copy will never get.
  for (const JobPtr& job : jobs_.All()) job->BlurVersions();
  const MutexLock lock(mu_);
  whole_ = true;
  standby_ = false;
  obstacle_ = absl::UnavailableError("it has just taken over");
  if (state_ == State::STANDBY) state_ = State::JOINING;
}

absl::Status Shard::TakeSeed(const v1::Event::Seed& seed) {
  if (seeded_ || !reconciler_.starting())
    return absl::UnavailableError("the shard has its state already");
  if (!IsUsable(seed.placement())) return absl::InvalidArgumentError("there is no placement");
  // What this process had before is out of date, and must not be taken for its state.
  RETURN_IF_ERROR(archive_.fs().Remove(archive_.ShutdownFile()));
  RETURN_IF_ERROR(archive_.fs().Remove(archive_.UsedShutdownFile()));
  RETURN_IF_ERROR(ledger_file_.Replace(seed.ledger()));
  seeded_ = true;
  placement_ = seed.placement();
  const SlotSet served = SlotsOf(placement_, options_.shard);
  owned_slots_.Set(served, served, placement_.epoch());
  reconciler_.StartEmpty(seed.ledger());
  const MutexLock lock(mu_);
  ledger_ = seed.ledger();
  return absl::OkStatus();
}

absl::Status Shard::HoldSlots(const SlotSet& slots, bool complete) {
  collector_.Await(/*hurry=*/true);
  const SlotSet held = slots | owned_slots_.served();
  RETURN_IF_ERROR(reconciler_.CheckRoom(held & ~owned_slots_.held()));
  Log([&](v1::Event& event) { Describe(held, complete, event); });
  owned_slots_.Set(owned_slots_.served(), held, owned_slots_.epoch());
  complete_ = complete;
  return reconciler_.Widen();
}

void Shard::EndMove() {
  mu_.lock();
  const std::shared_ptr<SlotMigration> ended = std::move(migration_);
  mu_.unlock();
  if (ended != nullptr) ended->Close();
}

absl::Status Shard::Place(const v1::Placement& placement) {
  const SlotSet served = SlotsOf(placement, options_.shard);
  const SlotSet held = owned_slots_.held();
  if (served.none() || (served & ~(complete_ ? held : owned_slots_.served())).any())
    return absl::FailedPreconditionError("the shard lacks slots that the map gives it");
  const bool changed = served != held || served != owned_slots_.served();
  placement_ = placement;
  complete_ = false;
  owned_slots_.Set(served, served, placement.epoch());
  for (const JobPtr& job : changed ? jobs_.All() : std::vector<JobPtr>()) job->KeepOwnedSlots();
  if (served != held) collector_.Start(jobs_.All());
  return absl::OkStatus();
}

absl::Status Shard::ReplayAdopt(const Request::Adopt& adopt) {
  v1::PeerResponse response;
  // A draft may not have fitted on the primary either. If it has, something is done with it later.
  const absl::Status status = Adopt(adopt, response);
  if (adopt.has_ledger()) RETURN_IF_ERROR(status);
  missed_drafts_.clear();
  for (const v1::CatalogEntry& draft : adopt.drafts()) {
    if (!reconciler_.HasDraft(draft)) missed_drafts_.insert(draft.generation());
  }
  if (reconciler_.crashed().empty()) return absl::OkStatus();
  return absl::DataLossError("the standby could not make or load a tensor that its primary has");
}

absl::Status Shard::ReplayLocked(const v1::Event& event) {
  if (event.has_seed()) return TakeSeed(event.seed());
  if (!seeded_) return absl::FailedPreconditionError("the shard has not been seeded");
  switch (event.event_case()) {
    case v1::Event::kHolding:
      return HoldSlots(SlotsOfRuns(event.holding().slot_runs()), event.holding().complete());
    case v1::Event::kAdopt:
      return ReplayAdopt(event.adopt());
    case v1::Event::kCounts:
      TakeCounts(event.counts(), /*crashed=*/false);
      return absl::OkStatus();
    case v1::Event::kDigest: {
      Request::Act act;
      act.set_digest(true);
      saver_.Start(event.digest().serial(), act, {jobs_.Find(event.digest().job())},
                   Extent(owned_slots_.served()));
      return absl::OkStatus();
    }
    case v1::Event::kState:
      RETURN_IF_ERROR(CheckPlainName("job", event.job()));
      RETURN_IF_ERROR(reconciler_.AddEmpty(event.job(), event.state(), CopyLedger()));
      break;
    default:
      if (missed_drafts_.contains(event.write().generation()))
        return absl::ResourceExhaustedError("the standby has no room for a new tensor");
  }
  return jobs_.Find(event.job())->replication().Replay(event, /*may_overdraw=*/true);
}

absl::Status Shard::Replay(const v1::Event& event) {
  const MutexLock lock(control_);
  return ReplayLocked(event);
}

absl::Status Shard::Expect(const Request::Move& move) {
  if (const std::shared_ptr<SlotMigration> present = migration();
      present && present->id() == move.id())
    return absl::OkStatus();
  for (const v1::Event& event : move.events()) RETURN_IF_ERROR(ReplayLocked(event));
  if (migration() != nullptr || (move.events().empty() && NeedsRejoin()))
    return absl::UnavailableError("the shard has to rejoin its cluster first");
  if (!IsUsable(move.target())) return absl::InvalidArgumentError("there is no target");
  for (const JobPtr& job : jobs_.All()) {
    for (const Entry& entry : job->Entries()) {
      if (!entry.draft && entry.tensor->lost()) return entry.tensor->spec().LostError();
    }
  }
  const auto replay = [this](const v1::Event& event) {
    if (event.has_confirm()) return Confirm(Now() + absl::Seconds(5));
    if (!event.has_page() && !event.has_write() && !event.has_expire())
      return absl::InvalidArgumentError("only data moves with slots");
    if (const std::shared_ptr<LogShipper> standby = shipper();
        standby != nullptr && event.has_page())
      standby->AwaitLull();
    return jobs_.Find(event.job())->replication().Replay(event, /*may_overdraw=*/false);
  };
  {
    const MutexLock lock(mu_);
    migration_ = std::make_shared<SlotMigration>(move, placement_, options_.shard, replay);
  }
  return HoldSlots(SlotsOf(move.target(), options_.shard), /*complete=*/false);
}

absl::Status Shard::MoveLocked(const Request::Move& move, SlotMigration& present) {
  switch (move.step()) {
    case Request::Move::SEND:
      present.Start(jobs_, peers_, progress_);
      return absl::OkStatus();
    case Request::Move::CLOSE:
      for (const JobPtr& job : jobs_.All()) job->cuts().CutShort(move.unfinished());
      return absl::OkStatus();
    case Request::Move::BRIEF:
      for (const v1::Event& event : move.events()) RETURN_IF_ERROR(ReplayLocked(event));
      return absl::OkStatus();
    case Request::Move::HAND_OVER:
      // The others may not have finished, but then the map never gives the shard their slots.
      RETURN_IF_ERROR(HoldSlots(owned_slots_.held(), /*complete=*/true));
      SetPrepared(Now());
      return present.HandOver(jobs_.All());
    default:
      return absl::InvalidArgumentError("the step is of no known kind");
  }
}

absl::Status Shard::Move(const Request::Move& move, uint64_t term) {
  if (move.step() == Request::Move::TIDY) {
    collector_.Await(/*hurry=*/false);
    return absl::OkStatus();
  }
  std::shared_ptr<SlotMigration> present;
  {
    const MutexLock lock(control_);
    if (state_ == State::STOPPING) return absl::UnavailableError("the shard is stopping");
    RETURN_IF_ERROR(CheckTerm(term));
    if (move.step() == Request::Move::EXPECT) return Expect(move);
    present = migration();
    if (present == nullptr || present->id() != move.id())
      return absl::UnavailableError("the resize was interrupted");
    if (move.step() != Request::Move::AWAIT) return MoveLocked(move, *present);
  }
  return present->Await();
}

absl::Status Shard::TakeSlots(const Request& request, v1::PeerResponse& response) const {
  const std::shared_ptr<SlotMigration> present = migration();
  if (present == nullptr || present->id() != request.log_batch().stream())
    return absl::UnavailableError("the resize is over");
  return present->Take(request.sender(), request.log_batch(), response);
}

}  // namespace paramd
