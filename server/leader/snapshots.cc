#include "server/leader/snapshots.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "server/checkpoint/retention.h"
#include "server/checkpoint/sinks.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

using Act = v1::PeerRequest::Act;

// For the turns that follow long work, when the caller's deadline may be far off or past.
absl::Time Soon() { return Now() + absl::Seconds(30); }

// By job, the sum of the shards' counts of changes.
std::map<std::string, uint64_t> Changes(const Answers& answers) {
  std::map<std::string, uint64_t> changes;
  for (const v1::PeerResponse& answer : answers) {
    for (const v1::JobState& state : answer.jobs()) changes[state.job()] += state.changes();
  }
  return changes;
}

absl::Status NothingToSave(const std::string& job) {
  return absl::NotFoundError(absl::StrCat("job ", Quoted(job), " has nothing to save"));
}

absl::Status Lost(const std::string& name) {
  return absl::DataLossError(absl::StrCat("a shard has lost its share of ", Quoted(name),
                                          "; restore, assign or remove it first"));
}

void ListTrainers(const Answers& drained, v1::Manifest& manifest) {
  std::map<uint64_t, v1::Manifest::Trainer> trainers;
  for (const v1::PeerResponse& answer : drained) {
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

struct Snapshots::Pending {
  v1::Manifest manifest;
  uint64_t cut = 0;
  uint64_t rejoins = 0;
  uint64_t ledger_version = 0;
  // The LatestOrigin of each of its tensors.
  std::set<uint64_t> origins;
  // The id of its namesake, which goes with the same change of the ledger.
  uint64_t replaces = 0;
};

absl::StatusOr<v1::Manifest> Snapshots::Find(const std::string& job,
                                             const std::string& name) const {
  RETURN_IF_ERROR(CheckPlainName("snapshot", name));
  for (const v1::Manifest& manifest : coordinator_.ledger().snapshots()) {
    if (manifest.job() == job && manifest.name() == name) return manifest;
  }
  return absl::NotFoundError(absl::StrCat("job ", Quoted(job), " has no snapshot ", Quoted(name)));
}

// Settling sweeps away the files that no snapshot owns yet.
absl::Status Snapshots::CheckNoRejoinSince(uint64_t rejoins) const {
  return coordinator_.rejoins() == rejoins ? absl::OkStatus()
                                           : absl::UnavailableError("a shard restarted meanwhile");
}

absl::StatusOr<Answers> Snapshots::Finish(uint64_t cut) {
  v1::PeerRequest request;
  request.set_serial(cut);
  request.mutable_finish();
  return coordinator_.Ask(request, absl::InfiniteFuture());
}

void Snapshots::Fetch(const std::vector<v1::Manifest>& manifests) {
  if (!options_.pooled()) return;
  v1::PeerRequest request;
  request.mutable_fetch()->mutable_manifests()->Assign(manifests.begin(), manifests.end());
  coordinator_.Ask(request, absl::InfiniteFuture()).IgnoreError();
}

// If this fails, a shard is away, and settling sweeps when it is back.
void Snapshots::Sweep() {
  coordinator_.Turn("tidying", Soon(), [&] { return coordinator_.Sweep(); }).IgnoreError();
}

// A cut would make the job on every shard.
bool Snapshots::HasTensors(const std::string& job) const {
  return std::ranges::count(coordinator_.ledger().tensors(), job, &v1::CatalogEntry::job) > 0;
}

absl::Status Snapshots::CheckRoomForSnapshot(const std::string& job) const {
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

absl::Status Snapshots::CutForSave(Pending& pending) {
  v1::Manifest& manifest = pending.manifest;
  RETURN_IF_ERROR(coordinator_.CheckDisks());
  pending.rejoins = coordinator_.rejoins();
  pending.ledger_version = coordinator_.ledger().version();
  const auto decide = [&](const Answers& drained) -> absl::StatusOr<Act> {
    Act act;
    *act.mutable_save() = manifest;
    for (const v1::TensorState& state : MergeTensors(drained)) {
      const v1::TensorInfo& info = state.info();
      if (info.lost() && !manifest.automatic()) return Lost(info.definition().name());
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

absl::Status Snapshots::AwaitParts(Pending& pending) {
  ASSIGN_OR_RETURN(const Answers finished, Finish(pending.cut));
  for (const v1::PeerResponse& answer : finished) *pending.manifest.add_parts() = answer.part();
  return absl::OkStatus();
}

absl::Status Snapshots::AddToLedger(absl::Span<const Pending> saves) {
  v1::Ledger next = coordinator_.ledger();
  absl::flat_hash_map<uint64_t, v1::CatalogEntry::Source> sources;
  for (const Pending& save : saves) {
    RETURN_IF_ERROR(CheckNoRejoinSince(save.rejoins));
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
  ASSIGN_OR_RETURN(const Answers reports, coordinator_.AskForReports());
  const uint64_t budget =
      std::ranges::min_element(reports, {}, &v1::PeerResponse::snapshot_budget)->snapshot_budget();
  DropSnapshots(ExpiredSnapshots(next, WallTime(), budget), next);
  return coordinator_.Commit(std::move(next), /*addition=*/false, /*sweep=*/true);
}

absl::Status Snapshots::Commit(absl::Span<const Pending> saves) {
  std::vector<v1::Manifest> manifests;
  for (const Pending& save : saves) manifests.push_back(save.manifest);
  Fetch(manifests);
  RETURN_IF_ERROR(
      coordinator_.Turn("committing a snapshot", Soon(), [&] { return AddToLedger(saves); }));
  for (const v1::Manifest& manifest : manifests) {
    spdlog::info("job {}: saved snapshot {} at step {}, {}", Quoted(manifest.job()),
                 Quoted(manifest.name()), manifest.step(), HumanBytes(TotalBytes(manifest)));
  }
  Fetch();  // For a standby that has come during the save.
  return absl::OkStatus();
}

absl::Status Snapshots::SaveAs(v1::Manifest& manifest, absl::Time deadline) {
  Pending pending{manifest};
  RETURN_IF_ERROR(coordinator_.Turn("starting a save", deadline, [&] {
    const absl::StatusOr<v1::Manifest> existing = Find(manifest.job(), manifest.name());
    if ((!existing.ok() || manifest.replaceable()) &&
        !IsTaken(coordinator_.ledger(), manifest.id())) {
      if (existing.ok()) pending.replaces = existing->id();
      if (!manifest.automatic() && !existing.ok())
        RETURN_IF_ERROR(CheckRoomForSnapshot(manifest.job()));
      return HasTensors(manifest.job()) ? CutForSave(pending) : NothingToSave(manifest.job());
    }
    if (existing.ok() && existing->id() == manifest.id()) {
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
  if (!status.ok()) Sweep();
  manifest = std::move(pending.manifest);
  return status;
}

absl::StatusOr<v1::Manifest> Snapshots::Save(const std::string& job,
                                             const v1::SnapshotRequest& request,
                                             absl::Time deadline) {
  RETURN_IF_ERROR(CheckPlainName("snapshot", request.name()));
  v1::Manifest manifest;
  manifest.set_id(request.id() == 0 ? RandomId() : request.id());
  manifest.set_job(job);
  manifest.set_name(request.name());
  manifest.set_automatic(request.automatic());
  manifest.set_replaceable(request.replace());
  RETURN_IF_ERROR(
      lock_.Run("saving a snapshot", deadline, [&] { return SaveAs(manifest, deadline); }));
  // The snapshot stands in any case. The status shows a backup that fails, and it is tried again.
  backups_.Run().IgnoreError();
  return manifest;
}

absl::StatusOr<std::vector<std::string>> Snapshots::ChangedJobs() {
  ASSIGN_OR_RETURN(const Answers reports, coordinator_.AskForReports());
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

absl::Status Snapshots::SaveChangedJobs() {
  return lock_.Run("saving a snapshot", absl::InfiniteFuture(), [&] {
    std::vector<std::string> jobs;
    RETURN_IF_ERROR(coordinator_.Turn("starting a save", Soon(), [&]() -> absl::Status {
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
      absl::Status saved =
          coordinator_.Turn("starting a save", Soon(), [&] { return CutForSave(pending); });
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
    if (!status.ok()) Sweep();
    return status;
  });
}

absl::StatusOr<v1::Manifest> Snapshots::Verify(const std::string& job, const std::string& name,
                                               absl::Time deadline) {
  v1::PeerRequest request;
  v1::Manifest& manifest = *request.mutable_verify()->mutable_manifest();
  RETURN_IF_ERROR(lock_.Run("verifying a snapshot", deadline, [&] {
    RETURN_IF_ERROR(coordinator_.Turn("finding a snapshot", deadline, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(manifest, Find(job, name));
      return absl::OkStatus();
    }));
    Fetch();
    return Within("snapshot " + Quoted(name),
                  coordinator_.Ask(request, absl::InfiniteFuture()).status());
  }));
  return manifest;
}

absl::StatusOr<v1::Manifest> Snapshots::Remove(const std::string& job, const std::string& name,
                                               uint64_t id, absl::Time deadline) {
  v1::Manifest manifest;
  RETURN_IF_ERROR(lock_.Run("removing a snapshot", deadline, [&] {
    return coordinator_.Turn("removing a snapshot", deadline, [&]() -> absl::Status {
      const absl::StatusOr<v1::Manifest> found = Find(job, name);
      if (id != 0 && (!found.ok() || found->id() != id)) return absl::OkStatus();
      ASSIGN_OR_RETURN(manifest, found);
      v1::Ledger next = coordinator_.ledger();
      DropSnapshots({manifest.id()}, next);
      return coordinator_.Commit(std::move(next), /*addition=*/false, /*sweep=*/true);
    });
  }));
  backups_.Run().IgnoreError();  // As after a save.

  return manifest;
}

absl::Status Snapshots::Stage(const v1::RestoreRequest& request, RestorePlan& plan) {
  v1::PeerRequest verify;
  *verify.mutable_verify()->mutable_manifest() = plan.manifest;
  verify.mutable_verify()->set_uploaded(request.has_uploaded());
  verify.mutable_verify()->set_restore_prefix(plan.prefix);
  verify.mutable_verify()->set_keeps_others(plan.shard.has_value());
  if (!request.has_uploaded()) Fetch();
  const absl::StatusOr<Answers> verified =
      coordinator_.Ask(verify, absl::InfiniteFuture(), plan.shard);
  RETURN_IF_ERROR(Within("snapshot " + Quoted(plan.manifest.name()), verified.status()));
  plan.saved = MergeTensors(*verified);
  if (request.has_uploaded()) Fetch({plan.manifest});
  return absl::OkStatus();
}

absl::Status Snapshots::Switch(const RestorePlan& plan) {
  const std::string& job = plan.manifest.job();
  ASSIGN_OR_RETURN(v1::Ledger next,
                   plan.Apply(coordinator_.ledger(), [&] { return coordinator_.NewGeneration(); }));
  // Their creators find the restored tensors when they next call.
  std::erase_if(coordinator_.drafts(), [&](const auto& draft) {
    return draft.first.first == job && draft.first.second.starts_with(plan.prefix);
  });
  const auto decide = [&](const Answers& drained) {
    Act act;
    *act.mutable_adopt()->mutable_ledger() = std::move(next);
    if (plan.shard) {
      for (v1::TensorState& counts : MergeTensors(drained)) *act.add_counts() = std::move(counts);
    }
    return act;
  };
  return coordinator_.Cut(job, decide).status();
}

absl::Status Snapshots::Restore(const std::string& job, const v1::RestoreRequest& request,
                                absl::Time deadline) {
  if (request.has_shard() && request.shard() >= coordinator_.shards()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("there is no shard %d: the shards are 0 to %d", request.shard(),
                        coordinator_.shards() - 1));
  }
  RestorePlan plan{.id = request.id() == 0 ? RandomId() : request.id(), .prefix = request.prefix()};
  if (request.has_shard() && coordinator_.shards() > 1) plan.shard = request.shard();
  if (request.has_uploaded()) {
    RETURN_IF_ERROR(CheckManifest(request.uploaded()));
    plan.manifest = request.uploaded();
    plan.manifest.set_id(plan.id);
    plan.manifest.set_job(job);
  }
  return lock_.Run("restoring a snapshot", deadline, [&] {
    uint64_t rejoins = 0;
    bool done = false;
    RETURN_IF_ERROR(coordinator_.Turn("starting a restore", deadline, [&]() -> absl::Status {
      rejoins = coordinator_.rejoins();
      done = coordinator_.ledger().restore() == plan.id;
      if (done) return absl::OkStatus();
      RETURN_IF_ERROR(coordinator_.CheckDisks());
      if (request.has_uploaded()) {
        return !IsTaken(coordinator_.ledger(), plan.id)
                   ? absl::OkStatus()
                   : absl::AlreadyExistsError("the restore's id is that of a snapshot");
      }
      ASSIGN_OR_RETURN(plan.manifest, Find(job, request.name()));
      return absl::OkStatus();
    }));
    if (done) return absl::OkStatus();
    absl::Status status = Stage(request, plan);
    if (status.ok()) {
      status = coordinator_.Turn("restoring a snapshot", Soon(), [&] {
        RETURN_IF_ERROR(CheckNoRejoinSince(rejoins));
        return Switch(plan);
      });
    }
    // An upload stays for another try, if one can help.
    if (!absl::IsUnavailable(status)) Sweep();

    return status;
  });
}

absl::StatusOr<v1::DigestResponse> Snapshots::Digest(const std::string& job, absl::Time deadline) {
  v1::DigestResponse response;
  absl::uint128 sum = 0;
  const auto decide = [&](const Answers& drained) -> absl::StatusOr<Act> {
    for (const v1::TensorState& state : MergeTensors(drained)) {
      if (state.info().lost()) return Lost(state.info().definition().name());
      sum += DigestCounts(state.info());
    }
    Act act;
    act.set_digest(true);
    return act;
  };
  RETURN_IF_ERROR(lock_.Run("taking a digest", deadline, [&]() -> absl::Status {
    uint64_t cut = 0;
    RETURN_IF_ERROR(coordinator_.Turn("taking a digest", deadline, [&]() -> absl::Status {
      if (!HasTensors(job)) return absl::OkStatus();
      ASSIGN_OR_RETURN(cut, coordinator_.Cut(job, decide));
      return absl::OkStatus();
    }));
    ASSIGN_OR_RETURN(const Answers finished, cut == 0 ? Answers() : Finish(cut));
    for (const v1::PeerResponse& answer : finished) {
      sum += absl::MakeUint128(answer.digest_high(), answer.digest_low());
      response.set_standbys(response.standbys() + (answer.standby_agrees() ? 1 : 0));
    }
    return absl::OkStatus();
  }));
  response.set_digest(absl::StrFormat("%032x", sum));
  return response;
}

}  // namespace paramd
