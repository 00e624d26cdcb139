#include "server/shard/shard_snapshots.h"

#include <tuple>

namespace paramd {

absl::Status Verify(ShardCore& shard, const v1::PeerRequest::Verify& verify,
                    v1::VerifyReply& reply) {
  const v1::Manifest& manifest = verify.manifest();
  RETURN_IF_ERROR(CheckManifest(manifest));
  RETURN_IF_ERROR(CheckPlainName("job", manifest.job()));
  if (verify.uploaded()) RETURN_IF_ERROR(shard.archive.AcceptUpload(manifest));
  ASSIGN_OR_RETURN(const std::vector<v1::StreamHeader> parts,
                   shard.archive.Verify(manifest, /*repair=*/verify.has_restore_prefix()));
  if (!verify.has_restore_prefix()) return absl::OkStatus();
  for (const v1::StreamHeader& part : parts) reply.mutable_tensors()->MergeFrom(part.tensors());
  const Turns::Turn turn = shard.turns.Take(Turns::Scope::Ledger());
  return shard.reconciler.CheckRoom(verify, parts);
}

absl::Status BackUp(ShardCore& shard, const v1::PeerRequest::BackUp& request,
                    v1::BackUpReply& reply) {
  if (shard.options.backup_dir.empty()) {
    reply.set_ledger_version(UINT64_MAX);
    return absl::OkStatus();
  }
  const v1::Ledger ledger = shard.ledger.Copy();
  if (request.drop_retired()) return shard.archive.DropRetiredBackups(ledger, request.retired());
  reply.set_ledger_version(ledger.version());
  absl::Status status = shard.archive.BackUp(ledger);
  if (!shard.life.stopping()) shard.runtime.problems.Set(v1::Problem::BACKUP, status);
  return status;
}

absl::Status Fetch(ShardCore& shard, const v1::PeerRequest::Fetch& fetch) {
  absl::Status own = shard.part_fetcher.Fetch(fetch);
  const std::shared_ptr<LogShipper> standby = shard.standby.required();
  if (standby == nullptr) return own;
  // A full disk there must not stop saves here, nor cost the shard its standby. While the problem
  // lasts, the standby session tries again.
  const absl::Status theirs = standby->Ask(fetch).status();
  if (!standby->closed()) shard.runtime.problems.Set(v1::Problem::STANDBY_SNAPSHOTS, theirs);
  return own;
}

absl::Status Finish(ShardCore& shard, uint64_t serial, v1::FinishReply& reply) {
  ASSIGN_OR_RETURN(reply, shard.saver.Finish(serial));
  const std::shared_ptr<LogShipper> standby = shard.standby.required();
  if (reply.has_part() || standby == nullptr) return absl::OkStatus();
  // The standby has no digest if it was still being seeded at the cut.
  const absl::StatusOr<v1::FinishReply> theirs =
      standby->Ask(v1::PeerRequest::Finish(), absl::InfiniteFuture(), WithSerial(serial));
  if (!theirs.ok()) return absl::OkStatus();
  const auto sums = [](const v1::FinishReply& found) {
    return std::tuple(found.digest_high(), found.digest_low(), found.digest_counts());
  };
  reply.set_standby_agrees(sums(*theirs) == sums(reply));
  if (reply.standby_agrees()) return absl::OkStatus();
  absl::Status differs = absl::InternalError("the standby's copy differs, and is made afresh");
  standby->Fail(differs);
  return differs;
}

}  // namespace paramd
