#include "server/shard/adoption.h"

#include "spdlog/spdlog.h"

namespace paramd {
namespace {

using Phase = ShardLife::Phase;

// For work that can wait until the disk is mended. A disk that is known to fail is in the log.
void LogDiskError(const ShardCore& shard, std::string_view what, const absl::Status& status) {
  if (!status.ok() && shard.runtime.problems.Get(v1::Problem::DISK).ok())
    spdlog::error("{}: {}", what, status.message());
}

bool IsRestore(const ShardCore& shard, const v1::PeerRequest::Adopt& adopt) {
  return adopt.has_ledger() && !adopt.addition() &&
         adopt.ledger().restore() != shard.ledger.Read(&v1::Ledger::restore);
}

absl::Status AdoptLedger(ShardCore& shard, const v1::PeerRequest::Adopt& adopt) {
  const v1::Ledger& ledger = adopt.ledger();
  if (adopt.addition() && ledger.version() != shard.ledger.version() + 1)
    return absl::UnavailableError("the shard has missed a change to the ledger");
  const bool restores = IsRestore(shard, adopt);
  shard.ledger.Update(ledger, adopt.addition());

  // The leader's copy is durable already. A full disk here must not stop training.
  absl::Status written = shard.ledger.file().Write(ledger, adopt.addition());
  if (!written.ok() && adopt.addition())
    written = shard.ledger.file().Write(shard.ledger.Copy(), /*addition=*/false);
  LogDiskError(shard, "cannot keep a copy of the ledger", written);

  const bool starting = shard.life.is_empty();
  const absl::Status status = adopt.addition()
                                  ? shard.reconciler.Add(ledger.tensors())
                                  : shard.reconciler.Match(ledger, adopt.drafts(), starting);
  if (starting && status.ok()) shard.life.Enter(Phase::kLoaded);

  // A standby loads from its own files. It gets the same only if both have found the right ones,
  // and if it has all the pages that were there before.
  const bool as_decided = status.ok() && shard.reconciler.crashed().empty();
  const std::shared_ptr<LogShipper> standby = shard.standby.shipper();
  if (standby != nullptr && (!as_decided || (restores && !standby->required())))
    standby->Fail(absl::AbortedError("the shard has loaded what the standby may not have"));
  // Only a rejoin cut can tell the trainers.
  if (!as_decided && shard.life.has_served()) shard.life.Enter(Phase::kApart);
  return status;
}

}  // namespace

absl::StatusOr<v1::AdoptReply> Adopt(ShardCore& shard, const v1::PeerRequest::Adopt& adopt) {
  if (adopt.sweep()) shard.saver.Abort();
  if (adopt.has_placement()) shard.slots.SetMigration(nullptr);
  // A standby may have taken over since the leader had the snapshot checked, and lack its part. It
  // must not drop the present state before it has that.
  if (IsRestore(shard, adopt) && !shard.life.is_standby() && !shard.life.is_empty())
    RETURN_IF_ERROR(shard.part_fetcher.Require(shard.reconciler.SourcesNeeded(adopt.ledger())));

  shard.standby.Log(
      [&](v1::Event& event) { (*event.mutable_adopt() = adopt).clear_team_changes(); });
  if (adopt.has_placement()) RETURN_IF_ERROR(shard.slots.Place(adopt.placement()));
  if (adopt.has_ledger()) RETURN_IF_ERROR(AdoptLedger(shard, adopt));
  if (adopt.sweep()) {
    const v1::Ledger ledger = shard.ledger.Copy();
    LogDiskError(shard, "cannot tidy the snapshots", shard.archive.Sweep(ledger));
    LogDiskError(shard, "cannot tidy the shutdown file",
                 shard.recovery.DropUsedShutdownFile(ledger));
  }
  for (const v1::JobState& job : adopt.team_changes())
    shard.jobs.Find(job.job())->cuts().ChangeTeams(job.team_change());

  v1::AdoptReply reply;
  const absl::Status drafted = shard.reconciler.MatchDrafts(adopt.drafts(), reply);
  shard.jobs.DropEmpty();
  // A draft that does not fit is its creator's problem, and must not undo a decision.
  if (!adopt.has_ledger()) {
    RETURN_IF_ERROR(drafted);
    return reply;
  }
  for (const JobPtr& job : shard.jobs.All()) {
    v1::JobState& state = *reply.add_jobs();
    state.set_job(job->name());
    *state.mutable_team_change() = job->Inspect(&JobState::team_change);
  }
  return reply;
}

void AdoptCounts(ShardCore& shard, const v1::TensorState& counts, bool crashed) {
  shard.standby.Log([&](v1::Event& event) { *event.mutable_counts() = counts; });
  shard.jobs.Find(counts.job())->EditCatalog([&](Catalog& catalog) {
    const absl::StatusOr<Entry*> found = catalog.Find(counts.info().definition().name(), 0);
    if (!found.ok()) return false;
    Entry& entry = **found;
    if (crashed && entry.team != nullptr && counts.has_team())
      entry.team->Conform(counts.team(), entry);
    entry.samples = counts.info().samples();
    entry.version = std::max(entry.version, counts.info().version());
    return std::exchange(entry.step, counts.info().step()) != counts.info().step();
  });
}

}  // namespace paramd
