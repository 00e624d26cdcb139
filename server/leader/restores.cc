#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "server/leader/done_calls.h"
#include "server/leader/drained.h"
#include "server/leader/restores.h"

namespace paramd {

using Act = v1::PeerRequest::Act;

absl::Status Restores::Stage(const v1::RestoreRequest& request, RestorePlan& plan) {
  v1::PeerRequest::Verify verify;
  *verify.mutable_manifest() = plan.manifest;
  verify.set_uploaded(request.has_uploaded());
  verify.set_restore_prefix(plan.prefix);
  verify.set_keeps_others(plan.shard.has_value());
  if (!request.has_uploaded()) snapshots_.Fetch();
  const absl::StatusOr<std::vector<v1::VerifyReply>> verified = coordinator_.Ask(
      verify, absl::InfiniteFuture(), {},
      plan.shard ? std::optional(ShardRange{*plan.shard, *plan.shard + 1}) : std::nullopt);
  RETURN_IF_ERROR(Within("snapshot " + Quoted(plan.manifest.name()), verified.status()));
  plan.saved = MergeTensors(*verified);
  if (request.has_uploaded()) snapshots_.Fetch({plan.manifest});
  return absl::OkStatus();
}

absl::Status Restores::Switch(const RestorePlan& plan) {
  const std::string& job = plan.manifest.job();
  ASSIGN_OR_RETURN(v1::Ledger next,
                   plan.Apply(coordinator_.ledger(), [&] { return coordinator_.NewGeneration(); }));
  // Their creators find the restored tensors when they next call.
  std::erase_if(coordinator_.drafts(), [&](const auto& draft) {
    return draft.first.first == job && draft.first.second.starts_with(plan.prefix);
  });
  const auto decide = [&](const Drained& drained) {
    Act act;
    *act.mutable_adopt()->mutable_ledger() = std::move(next);
    if (plan.shard) {
      for (v1::TensorState& counts : MergeTensors(drained)) *act.add_counts() = std::move(counts);
    }
    return act;
  };
  return coordinator_.Cut(job, decide).status();
}

absl::Status Restores::Restore(const std::string& job, const v1::RestoreRequest& request,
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
  return snapshots_.Exclude("restoring a snapshot", deadline, [&] {
    uint64_t rejoins = 0;
    bool done = false;
    RETURN_IF_ERROR(
        coordinator_.LedgerTurn(job, "starting a restore", deadline, [&]() -> absl::Status {
          rejoins = coordinator_.rejoins();
          done = IsDone(coordinator_.ledger(), plan.id);
          if (done) return absl::OkStatus();
          RETURN_IF_ERROR(coordinator_.CheckDisks());
          if (request.has_uploaded()) {
            return !IsTaken(coordinator_.ledger(), plan.id)
                       ? absl::OkStatus()
                       : absl::AlreadyExistsError("the restore's id is that of a snapshot");
          }
          ASSIGN_OR_RETURN(plan.manifest, snapshots_.Find(job, request.name()));
          return absl::OkStatus();
        }));
    if (done) return absl::OkStatus();
    absl::Status status = Stage(request, plan);
    if (status.ok()) {
      status = coordinator_.LedgerTurn(job, "restoring a snapshot", Soon(), [&] {
        RETURN_IF_ERROR(snapshots_.CheckNoRejoinSince(rejoins));
        return Switch(plan);
      });
    }
    // An upload stays for another try, if one can help.
    if (!absl::IsUnavailable(status)) snapshots_.Sweep();

    return status;
  });
}

}  // namespace paramd
