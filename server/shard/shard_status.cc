#include "server/shard/shard_status.h"

#include "absl/strings/str_format.h"
#include "proto/base/messages.h"
#include "server/checkpoint/retention.h"

namespace paramd {
namespace {

// How long a status or a report waits for a disk that may hang.
constexpr absl::Duration kGlance = absl::Milliseconds(500);

absl::StatusOr<uint64_t> FreeBytes(const ShardCore& shard) {
  return shard.runtime.data.Hurried(kGlance).FreeBytes(shard.options.data_dir);
}

}  // namespace

v1::ShardStatus StatusOf(const ShardCore& shard, const std::string& job) {
  v1::ShardStatus status;
  shard.life.Describe(status);
  status.set_shard(shard.options.shard);
  status.set_memory_bytes(shard.runtime.memory.used());
  status.set_memory_limit_bytes(shard.runtime.memory.limit());
  status.set_work_done(shard.progress.done());
  status.set_work_total(shard.progress.total());

  const JobPtr found = shard.jobs.Find(job);
  for (const Entry& entry : found->Entries()) {
    if (entry.draft) continue;
    status.set_tensors(status.tensors() + 1);
    if (entry.tensor->lost()) status.add_lost(entry.name());
  }
  found->liveness().Describe(status);
  shard.ledger.Read([&](const v1::Ledger& ledger) {
    if (const auto loss = ledger.losses().find(job); loss != ledger.losses().end())
      *status.mutable_loss() = loss->second;
    if (const v1::Manifest* newest = NewestSnapshot(ledger, job))
      *status.mutable_newest_snapshot() = *newest;
  });
  status.set_backed_up(status.has_newest_snapshot() &&
                       shard.archive.IsBackedUp(status.newest_snapshot(), kGlance).value_or(false));
  return status;
}

void Report(const ShardCore& shard, const v1::PeerRequest::Report& report, v1::ReportReply& reply) {
  reply.set_epoch(shard.owned_slots.epoch());
  reply.set_memory_bytes(shard.runtime.memory.used());
  if (const std::shared_ptr<SlotMigration> migration = shard.slots.migration())
    reply.set_move(migration->id());
  reply.set_disk_error(shard.runtime.problems.Get(v1::Problem::DISK).message());
  shard.ledger.Read([&](const v1::Ledger& ledger) {
    if (ledger.version() > report.ledger_version()) *reply.mutable_ledger() = ledger;
    reply.set_ledger_version(ledger.version());
    reply.set_cluster(ledger.cluster());
  });
  if (report.brief()) return;

  for (const JobPtr& job : shard.jobs.All()) {
    v1::JobState& state = *reply.add_jobs();
    state.set_job(job->name());
    state.set_changes(job->Inspect(&JobState::changes));
  }
  // A disk that does not answer is no reason to prune.
  const absl::StatusOr<uint64_t> free = FreeBytes(shard);
  const uint64_t half = free.ok() ? (*free + shard.ledger.Read(BytesPerShard)) / 2 : UINT64_MAX;
  reply.set_snapshot_budget(shard.options.snapshot_budget_bytes.value_or(half));
}

absl::Status CheckRoomForStop(const ShardCore& shard) {
  const absl::StatusOr<uint64_t> free = FreeBytes(shard);
  const uint64_t needed = Saver::StopBytes(shard.runtime.memory.data_bytes());
  if (!free.ok() || *free >= needed) return absl::OkStatus();
  const uint64_t room = *free + shard.archive.UsedShutdownBytes(kGlance);
  if (room >= needed) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "it would write about %s to %s, which has room for %s; remove snapshots, or grow the disk",
      HumanBytes(needed), shard.options.data_dir.string(), HumanBytes(room)));
}

}  // namespace paramd
