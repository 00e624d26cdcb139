#include "server/leader/coordinator.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "server/leader/rejoin.h"

namespace paramd {
namespace {

using Request = v1::PeerRequest;

// For a step that does no long work. Long ones rely on the network to notice a silent shard.
constexpr absl::Duration kQuickStep = absl::Seconds(3);

}  // namespace

absl::Status Coordinator::Turn(const Turns::Scope& scope, std::string_view activity,
                               absl::Time deadline, Work work) {
  const auto soon = [&] { return std::min(deadline, Now() + kQuickStep); };
  ASSIGN_OR_RETURN(Turns::Turn turn, turns_.TakeBy(scope, activity, deadline));
  ASSIGN_OR_RETURN(const bool in_step, scope.everything ? false : Survey(scope.ledger, soon()));
  if (!in_step) {
    // A rejoin cut is of all jobs. Another turn may have made one while this one waited.
    if (!scope.everything) {
      turn = {};
      ASSIGN_OR_RETURN(turn, turns_.TakeBy(Turns::Scope::Everything(), activity, deadline));
    }
    RETURN_IF_ERROR(Gather(soon()));
    const auto is_apart = [&](const v1::ReportReply& report) {
      return report.joining() || !HasPresentDecisions(report);
    };
    if (std::ranges::any_of(reports_, is_apart)) RETURN_IF_ERROR(Rejoin());
    if (std::ranges::all_of(reports_, &v1::ReportReply::overlaps)) turn.Narrow(scope);
  }
  if (!scope.ledger) return work();
  ++ledger_turns_;
  const absl::Cleanup at_last = [&] { ++ledger_turns_; };
  return work();
}

bool Coordinator::HasPresentDecisions(const v1::ReportReply& report) const {
  return report.ledger_version() == ledger_version_ && report.epoch() == placement_.epoch() &&
         report.move() == move_;
}

absl::StatusOr<bool> Coordinator::Survey(bool has_ledger, absl::Time deadline) {
  if (shards() == 0 || peers_.map()->placement().epoch() != placement_.epoch()) return false;
  const uint64_t ledger_turns = ledger_turns_;
  mu_.lock();
  const std::set<uint64_t> cuts = cuts_;
  const uint64_t last_serial = serial_;
  mu_.unlock();
  ASSIGN_OR_RETURN(std::vector<v1::ReportReply> reports,
                   AskForReports(/*brief=*/true, UINT64_MAX, deadline));

  // A shard may be prepared for another job's cut that was under way at some time of the survey.
  const auto is_live = [&](uint64_t serial) {
    return cuts.contains(serial) || serial > last_serial;
  };
  const auto is_in_step = [&](const v1::ReportReply& report) {
    if (!report.overlaps()) return false;
    if (report.joining() &&
        (report.prepared().empty() || !std::ranges::all_of(report.prepared(), is_live)))
      return false;
    return HasPresentDecisions(report) || ledger_turns % 2 == 1 || ledger_turns != ledger_turns_;
  };
  if (!std::ranges::all_of(reports, is_in_step)) return false;
  if (has_ledger) reports_ = std::move(reports);
  return true;
}

absl::Status Coordinator::Gather(absl::Time deadline) {
  placement_ = peers_.map()->placement();
  shards_ = placement_.shards();
  ASSIGN_OR_RETURN(reports_, AskForReports(/*brief=*/true, ledger_.version(), deadline));
  const auto first = std::ranges::find_if(reports_, &v1::ReportReply::cluster);
  for (uint32_t shard = 0; shard < shards(); ++shard) {
    if (reports_[shard].cluster() == 0 || reports_[shard].cluster() == first->cluster()) continue;
    return absl::FailedPreconditionError(
        absl::StrFormat("the data directories of %s and %s are from different clusters",
                        peers_.Label(first - reports_.begin()), peers_.Label(shard)));
  }
  const MutexLock lock(mu_);
  for (v1::ReportReply& report : reports_) {
    serial_ = std::max(serial_, report.serial());
    if (report.ledger().version() <= ledger_.version()) continue;
    ledger_ = std::move(*report.mutable_ledger());
    ledger_version_ = ledger_.version();
    for (const v1::CatalogEntry& entry : ledger_.tensors())
      generation_ = std::max(generation_, entry.generation());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<v1::ReportReply>> Coordinator::AskForReports(bool brief,
                                                                        uint64_t known_version,
                                                                        absl::Time deadline) {
  Request::Report report;
  report.set_ledger_version(known_version);
  report.set_brief(brief);
  return Ask(report, deadline);
}

absl::StatusOr<std::vector<v1::ReportReply>> Coordinator::AskForReports() {
  return AskForReports(/*brief=*/false, ledger_.version(), Now() + kQuickStep);
}

absl::Status Coordinator::CheckDisks() const {
  for (uint32_t shard = 0; shard < reports_.size(); ++shard) {
    if (reports_[shard].disk_error().empty()) continue;
    return {
        options_.pooled() ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition,
        absl::StrCat(peers_.Label(shard), ": ", reports_[shard].disk_error())};
  }
  return absl::OkStatus();
}

absl::Status Coordinator::Rejoin() {
  ++rejoins_;
  move_ = 0;
  if (ledger_.version() == 0) {
    v1::Ledger first;
    first.set_cluster(options_.pooled() ? peers_.map()->cluster() : RandomId());
    RETURN_IF_ERROR(WriteLedger(first, /*addition=*/false));
  }
  // Shards load their state here, before anything is held.
  Request::Adopt adopt;
  *adopt.mutable_ledger() = ledger_;
  *adopt.mutable_placement() = placement_;
  ASSIGN_OR_RETURN(const std::vector<v1::AdoptReply> loaded, SendAdopt(std::move(adopt)));
  if (Request::Adopt missed = NewestTeamChanges(loaded); !missed.team_changes().empty())
    RETURN_IF_ERROR(SendAdopt(std::move(missed)).status());

  RETURN_IF_ERROR(RunCut("", /*rejoin=*/true, [&](const Drained& drained) {
                    return DecideRejoin(drained, ledger_, peers_);
                  }).status());

  // From this version on, a shutdown file that is older is known to be out of date.
  v1::Ledger rejoined = ledger_;
  rejoined.set_rejoined_version(ledger_.version());
  return Commit(std::move(rejoined), /*addition=*/false, /*sweep=*/true);
}

uint64_t Coordinator::NewGeneration() {
  const MutexLock lock(mu_);
  return generation_ = std::max<uint64_t>(generation_ + 1, absl::ToUnixMicros(WallTime()));
}

uint64_t Coordinator::NewSerial(bool of_cut) {
  const MutexLock lock(mu_);
  ++serial_;
  if (of_cut) cuts_.insert(serial_);
  return serial_;
}

void Coordinator::EndCut(uint64_t serial) {
  const MutexLock lock(mu_);
  cuts_.erase(serial);
}

absl::Status Coordinator::WriteLedger(v1::Ledger& next, bool addition) {
  next.set_version(ledger_.version() + 1);
  RETURN_IF_ERROR(Within(peers_.Label(kLeader), file_.Write(next, addition)));
  if (!addition) ledger_.Clear();
  ledger_.MergeFrom(next);
  ledger_version_ = ledger_.version();
  ledger_bytes_ = (addition ? ledger_bytes_ : 0) + next.ByteSizeLong();
  return absl::OkStatus();
}

void Coordinator::AddDrafts(Request::Adopt& adopt) const {
  for (const auto& [key, draft] : drafts_) *adopt.add_drafts() = draft.entry;
}

absl::StatusOr<std::vector<v1::AdoptReply>> Coordinator::SendAdopt(Request::Adopt adopt) {
  AddDrafts(adopt);
  const uint64_t serial = NewSerial(/*of_cut=*/false);
  TellNewShards(serial, adopt);
  return Ask(adopt, absl::InfiniteFuture(), WithSerial(serial));
}

void Coordinator::BeginMove(uint64_t id, uint32_t shards) {
  move_ = id;
  shards_after_move_ = shards;
}

void Coordinator::TellNewShards(uint64_t serial, const Request::Adopt& adopt) {
  // Only the resize depends on them.
  if (move_ != 0 &&
      !Ask(adopt, Now() + kQuickStep, WithSerial(serial), ShardRange{shards(), shards_after_move_})
           .ok())
    EndMove();
}

absl::Status Coordinator::Sweep() {
  // The files of a decision that was called off can go only once it is surely overwritten.
  if (file_.in_doubt()) return Commit(ledger_, /*addition=*/false, /*sweep=*/true);
  Request::Adopt adopt;
  adopt.set_sweep(true);
  return SendAdopt(std::move(adopt)).status();
}

absl::Status Coordinator::Commit(v1::Ledger next, bool addition, bool sweep) {
  RETURN_IF_ERROR(WriteLedger(next, addition));
  Request::Adopt adopt;
  *adopt.mutable_ledger() = std::move(next);
  adopt.set_addition(addition);
  adopt.set_sweep(sweep);
  return SendAdopt(std::move(adopt)).status();
}

absl::StatusOr<Request::Act> Coordinator::Prepare(uint64_t serial, const std::string& job,
                                                  bool rejoin, Decide decide) {
  absl::Cleanup call_off = [&] {
    Request::Act nothing;
    nothing.set_job(job);
    // A shard that misses this asks again.
    Ask(nothing, Now() + kQuickStep, WithSerial(serial)).IgnoreError();
  };
  Request::Hold hold;
  hold.set_job(job);
  ASSIGN_OR_RETURN(const std::vector<v1::HoldReply> held,
                   Ask(hold, Now() + kQuickStep, WithSerial(serial)));

  // Each shard begins what any other has begun, so that all have the same pushes.
  const auto drain_for = [&](uint32_t shard) {
    Request::Drain drain = PushesToCatchUp(held, shard);
    drain.set_rejoin(rejoin);
    return drain;
  };
  ASSIGN_OR_RETURN(const Drained drained,
                   AskEach(drain_for, Now() + options_.cut.drain + (2 * kQuickStep),
                           WithSerial(serial), {0, shards()}));

  ASSIGN_OR_RETURN(Request::Act act, decide(drained));
  act.set_job(job);
  act.set_drained(!rejoin);
  if (act.counts().empty()) EvenCounts(drained, act);
  if (act.has_adopt()) {
    RETURN_IF_ERROR(WriteLedger(*act.mutable_adopt()->mutable_ledger(), /*addition=*/false));
    AddDrafts(*act.mutable_adopt());
  }
  std::move(call_off).Cancel();
  return act;
}

absl::StatusOr<uint64_t> Coordinator::RunCut(const std::string& job, bool rejoin, Decide decide) {
  const uint64_t serial = NewSerial(/*of_cut=*/true);
  const absl::Cleanup at_last = [&] { EndCut(serial); };
  ASSIGN_OR_RETURN(const Request::Act act, Prepare(serial, job, rejoin, decide));
  if (act.has_adopt()) TellNewShards(serial, act.adopt());
  // The decision stands. A shard that fails to act stays closed until a rejoin cut reaches it.
  const absl::Status status = Ask(act, absl::InfiniteFuture(), WithSerial(serial)).status();
  if (!status.ok()) return absl::UnavailableError(status.message());
  return serial;
}

absl::Status Coordinator::Switch(absl::FunctionRef<absl::Status(const Drained&)> commit) {
  const auto decide = [&](const Drained& drained) -> absl::StatusOr<Request::Act> {
    RETURN_IF_ERROR(commit(drained));
    return Request::Act();
  };
  // This cut has no Act. The rejoin cut takes its place, with the gates still closed.
  RETURN_IF_ERROR(Prepare(NewSerial(/*of_cut=*/false), "", /*rejoin=*/false, decide).status());
  RETURN_IF_ERROR(Gather(Now() + kQuickStep));
  return Rejoin();
}

}  // namespace paramd
