#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "proto/base/messages.h"
#include "server/checkpoint/retention.h"
#include "server/leader/drained.h"
#include "server/leader/saves.h"
#include "server/leader/snapshots.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

using Act = v1::PeerRequest::Act;

// Whether a save with this id has been committed, even if its snapshot has been removed since.
bool HasBeenSaved(const v1::Ledger& ledger, uint64_t request_id) {
  const auto is_it = [&](const v1::Manifest& snapshot) { return IsKnownAs(snapshot, request_id); };
  return std::ranges::any_of(ledger.snapshots(), is_it) ||
         std::ranges::any_of(ledger.unlisted(), is_it) ||
         std::ranges::any_of(ledger.retired(), is_it);
}

// By job, the sum of the shards' counts of changes.
template <typename Reply>
std::map<std::string, uint64_t> Changes(const std::vector<Reply>& answers) {
  std::map<std::string, uint64_t> changes;
  for (const Reply& answer : answers) {
    for (const v1::JobState& state : answer.jobs()) changes[state.job()] += state.changes();
  }
  return changes;
}

absl::Status NothingToSave(const std::string& job) {
  return absl::NotFoundError(absl::StrCat("job ", Quoted(job), " has nothing to save"));
}

void ListTrainers(const Drained& drained, v1::Manifest& manifest) {
  std::map<uint64_t, v1::Manifest::Trainer> trainers;
  for (const v1::DrainReply& answer : drained) {
    for (const v1::TrainerProgress& progress : answer.jobs(0).trainers()) {
      v1::Manifest::Trainer& trainer = trainers[progress.trainer()];
      trainer.set_trainer(progress.trainer());
      trainer.set_name(progress.name());
      trainer.set_sequence(progress.begun());
      trainer.set_partial(trainer.partial() || progress.whole() < progress.begun());
    }
  }
  for (auto& [id, trainer] : trainers) *manifest.add_trainers() = std::move(trainer);
}

// Unlike its generation, this names a tensor through its alterations. Any restore changes it.
uint64_t LatestOrigin(const v1::CatalogEntry& entry) {
  uint64_t latest = entry.origin();
  for (const auto& [shard, origin] : entry.shard_origins()) latest = std::max(latest, origin);
  return latest;
}

}  // namespace

struct Saves::Pending {
  v1::Manifest manifest;
  uint64_t cut = 0;
  uint64_t rejoins = 0;
  uint64_t ledger_version = 0;
  // The LatestOrigin of each of its tensors.
  std::set<uint64_t> origins;
  // The id of its namesake, which goes with the same change of the ledger.
  uint64_t replaces = 0;
};

absl::Status Saves::CheckRoomForSnapshot(const std::string& job) const {
  if (coordinator_.ledger_bytes() > kMaxCatalogBytes)
    return absl::ResourceExhaustedError("the catalog is full; remove some snapshots");
  if (!options_.HasQuota(job)) return absl::OkStatus();
  int count = 0;
  size_t bytes = 0;
  for (const v1::Manifest& manifest : coordinator_.ledger().snapshots()) {
    if (manifest.job() != job || manifest.automatic()) continue;
    ++count;
    bytes += manifest.ByteSizeLong();
  }
  if (count < kSnapshotsWithinQuota && bytes < kMaxCatalogBytes / kCatalogShares)
    return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "a job with a quota can have no more than its %d named snapshots; remove some", count));
}

absl::Status Saves::CutForSave(Pending& pending) {
  v1::Manifest& manifest = pending.manifest;
  RETURN_IF_ERROR(coordinator_.CheckDisks());
  pending.rejoins = coordinator_.rejoins();
  pending.ledger_version = coordinator_.ledger().version();
  const auto decide = [&](const Drained& drained) -> absl::StatusOr<Act> {
    Act act;
    *act.mutable_save() = manifest;
    for (const v1::TensorState& state : MergeTensors(drained)) {
      const v1::TensorInfo& info = state.info();
      if (info.lost() && !manifest.automatic()) return LostShare(info.definition().name());
      if (info.lost()) manifest.add_lost(info.definition().name());
      manifest.set_step(std::max(manifest.step(), info.step()));
    }
    for (const v1::CatalogEntry& entry : coordinator_.ledger().tensors()) {
      if (entry.job() == manifest.job()) pending.origins.insert(LatestOrigin(entry));
    }
    if (pending.origins.empty()) return NothingToSave(manifest.job());
    manifest.set_tensors(pending.origins.size());
    manifest.set_unix_micros(absl::ToUnixMicros(WallTime()));
    manifest.set_changes(Changes(drained)[manifest.job()]);
    ListTrainers(drained, manifest);
    return act;
  };
  ASSIGN_OR_RETURN(pending.cut, coordinator_.Cut(manifest.job(), decide));
  return absl::OkStatus();
}

absl::Status Saves::AwaitParts(Pending& pending) {
  ASSIGN_OR_RETURN(const Snapshots::Finished finished, snapshots_.Finish(pending.cut));
  for (const v1::FinishReply& answer : finished) *pending.manifest.add_parts() = answer.part();
  return absl::OkStatus();
}

absl::Status Saves::AddToLedger(absl::Span<const Pending> saves) {
  v1::Ledger next = coordinator_.ledger();
  absl::flat_hash_map<uint64_t, v1::CatalogEntry::Source> sources;
  for (const Pending& save : saves) {
    RETURN_IF_ERROR(snapshots_.CheckNoRejoinSince(save.rejoins));
    *next.add_snapshots() = save.manifest;
    for (const uint64_t origin : save.origins) {
      sources[origin].set_snapshot(save.manifest.id());
      sources[origin].set_version(save.ledger_version);
    }
  }
  for (v1::CatalogEntry& entry : *next.mutable_tensors()) {
    if (const auto source = sources.find(LatestOrigin(entry)); source != sources.end())
      AddSource(source->second, entry);
  }
  for (const Pending& save : saves) {
    if (save.replaces != 0) DropSnapshots({save.replaces}, next);
  }
  ASSIGN_OR_RETURN(const std::vector<v1::ReportReply> reports, coordinator_.AskForReports());
  const uint64_t budget =
      std::ranges::min_element(reports, {}, &v1::ReportReply::snapshot_budget)->snapshot_budget();
  DropSnapshots(ExpiredSnapshots(next, WallTime(), budget), next);
  return coordinator_.Commit(std::move(next), /*addition=*/false, /*sweep=*/true);
}

absl::Status Saves::Commit(absl::Span<const Pending> saves) {
  std::vector<v1::Manifest> manifests;
  for (const Pending& save : saves) manifests.push_back(save.manifest);
  snapshots_.Fetch(manifests);
  RETURN_IF_ERROR(coordinator_.LedgerTurn("", "committing a snapshot", Soon(),
                                          [&] { return AddToLedger(saves); }));
  for (const v1::Manifest& manifest : manifests) {
    spdlog::info("job {}: saved snapshot {} at step {}, {}", Quoted(manifest.job()),
                 Quoted(manifest.name()), manifest.step(), HumanBytes(TotalBytes(manifest)));
  }
  snapshots_.Fetch();  // For a standby that has come during the save.
  return absl::OkStatus();
}

absl::Status Saves::SaveAs(v1::Manifest& manifest, absl::Time deadline) {
  Pending pending{manifest};
  RETURN_IF_ERROR(coordinator_.LedgerTurn(manifest.job(), "starting a save", deadline, [&] {
    const absl::StatusOr<v1::Manifest> existing = snapshots_.Find(manifest.job(), manifest.name());
    if ((!existing.ok() || manifest.replaceable()) &&
        !HasBeenSaved(coordinator_.ledger(), manifest.request_id())) {
      if (existing.ok()) pending.replaces = existing->id();
      if (!manifest.automatic() && !existing.ok())
        RETURN_IF_ERROR(CheckRoomForSnapshot(manifest.job()));
      return snapshots_.HasTensors(manifest.job()) ? CutForSave(pending)
                                                   : NothingToSave(manifest.job());
    }
    if (existing.ok() && IsKnownAs(*existing, manifest.request_id())) {
      manifest = *existing;  // The caller is trying again.
      return absl::OkStatus();
    }
    return absl::AlreadyExistsError(
        absl::StrCat("there is a snapshot ", Quoted(manifest.name()),
                     " already. Choose another name, or save with replace"));
  }));
  if (pending.cut == 0) return absl::OkStatus();
  absl::Status status = AwaitParts(pending);
  if (status.ok()) status = Commit({pending});
  if (!status.ok()) snapshots_.Sweep();
  manifest = std::move(pending.manifest);
  return status;
}

absl::StatusOr<v1::Manifest> Saves::Save(const std::string& job, const v1::SnapshotRequest& request,
                                         absl::Time deadline) {
  RETURN_IF_ERROR(CheckPlainName("snapshot", request.name()));
  v1::Manifest manifest;
  // Each try has an id of its own. One that has failed can leave its parts on any process, and
  // those must not be taken for the parts of this cut.
  manifest.set_id(RandomId());
  manifest.set_request_id(request.id() == 0 ? manifest.id() : request.id());
  manifest.set_job(job);
  manifest.set_name(request.name());
  manifest.set_automatic(request.automatic());
  manifest.set_replaceable(request.replace());
  RETURN_IF_ERROR(snapshots_.Exclude("saving a snapshot", deadline,
                                     [&] { return SaveAs(manifest, deadline); }));
  // The snapshot stands in any case. The status shows a backup that fails, and it is tried again.
  backups_.Run().IgnoreError();
  return manifest;
}

absl::StatusOr<std::vector<std::string>> Saves::ChangedJobs() {
  ASSIGN_OR_RETURN(const std::vector<v1::ReportReply> reports, coordinator_.AskForReports());
  std::map<std::string, uint64_t> changes = Changes(reports);
  std::map<std::string, std::optional<uint64_t>> saved;
  for (const v1::CatalogEntry& entry : coordinator_.ledger().tensors()) saved[entry.job()];
  for (const v1::Manifest& manifest : coordinator_.ledger().snapshots()) {
    if (saved.contains(manifest.job())) saved[manifest.job()] = manifest.changes();
  }
  std::vector<std::string> jobs;
  for (const auto& [job, saved_changes] : saved) {
    if (saved_changes != changes[job]) jobs.push_back(job);
  }
  return jobs;
}

absl::Status Saves::SaveChangedJobs() {
  return snapshots_.Exclude("saving a snapshot", absl::InfiniteFuture(), [&] {
    std::vector<std::string> jobs;
    RETURN_IF_ERROR(coordinator_.LedgerTurn("", "starting a save", Soon(), [&]() -> absl::Status {
      ASSIGN_OR_RETURN(jobs, ChangedJobs());
      return absl::OkStatus();
    }));
    // A commit rewrites the whole ledger, so one for each job would take quadratic time. Small jobs
    // share one, and a large job's snapshot does not wait for the jobs after it.
    absl::Status status;
    std::vector<Pending> saves;
    absl::Time commit_due = Now() + absl::Seconds(1);
    for (const std::string& job : jobs) {
      Pending pending;
      pending.manifest.set_id(RandomId());
      pending.manifest.set_job(job);
      pending.manifest.set_name(
          absl::FormatTime("auto-%Y%m%d-%H%M%E3S", WallTime(), absl::UTCTimeZone()));
      pending.manifest.set_automatic(true);
      absl::Status saved = coordinator_.LedgerTurn(job, "starting a save", Soon(),
                                                   [&] { return CutForSave(pending); });
      // Its tensors have been removed meanwhile.
      if (absl::IsNotFound(saved)) saved = absl::OkStatus();
      if (pending.cut != 0) saved = AwaitParts(pending);
      if (pending.cut != 0 && saved.ok()) saves.push_back(std::move(pending));
      status.Update(saved);
      // A shard that is away would fail every other job too, each after its own wait.
      const bool last = &job == &jobs.back() || absl::IsUnavailable(saved);
      if (!saves.empty() && (last || Now() >= commit_due)) {
        const absl::Time start = Now();
        status.Update(Commit(std::exchange(saves, {})));
        commit_due = Now() + std::max(absl::Seconds(1), 10 * (Now() - start));
      }
      if (last) break;
    }
    if (!status.ok()) snapshots_.Sweep();
    return status;
  });
}

}  // namespace paramd
