// The calls of the Admin service: each checks its caller, and goes to the part of the node that
// does the work.

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/messages.h"
#include "server/api/node.h"
#include "server/checkpoint/retention.h"

namespace paramd {

absl::Status Node::GetStatus(const Call& call, const v1::StatusRequest& request,
                             v1::ShardStatus& response) {
  ASSIGN_OR_RETURN(const Admitted who, Authorize(call, request.caller(), Role::kReader));
  response = Status(shard_host().get(), who.job);
  HideOtherJobs(call, response);
  return absl::OkStatus();
}

absl::Status Node::Set(const Call& call, const v1::SetRequest& request, v1::SetResponse& response) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kOperator));
  absl::Status status = who.leader->catalog().Set(who.job, request, Patience(call), response);
  return Audit(call, request.caller(), who,
               absl::StrFormat("set the rate of %s to %g after step %d", Quoted(request.name()),
                               request.lr(), response.step()),
               std::move(status));
}

absl::Status Node::Digest(const Call& call, const v1::DigestRequest& request,
                          v1::DigestResponse& response) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kTrainer));
  ASSIGN_OR_RETURN(response, who.leader->snapshots().Digest(who.job, Patience(call)));
  return absl::OkStatus();
}

absl::Status Node::SaveSnapshot(const Call& call, const v1::SnapshotRequest& request,
                                v1::Manifest& response) {
  // An automatic one has older ones pruned.
  ASSIGN_OR_RETURN(const Admitted who,
                   AdmitToLeader(call, request.caller(),
                                 request.automatic() ? Role::kOperator : Role::kTrainer));
  // A trainer can replace what was saved to be replaced, but not what an operator counts on.
  bool removes = false;
  who.shard().ledger().Read([&](const v1::Ledger& ledger) {
    for (const v1::Manifest& manifest : ledger.snapshots())
      removes |= request.replace() && manifest.job() == who.job &&
                 manifest.name() == request.name() && !manifest.replaceable();
  });
  if (removes) RETURN_IF_ERROR(Authorize(call, request.caller(), Role::kOperator).status());
  ASSIGN_OR_RETURN(response, who.leader->saves().Save(who.job, request, Patience(call)));
  return Audit(call, request.caller(), who, "saved snapshot " + Quoted(request.name()),
               absl::OkStatus());
}

absl::Status Node::ListSnapshots(const Call& call, const v1::SnapshotRequest& request,
                                 v1::SnapshotList& response) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kReader));
  who.shard().ledger().Read([&](const v1::Ledger& ledger) {
    for (const v1::Manifest& manifest : ledger.snapshots()) {
      if (manifest.job() == who.job) *response.add_snapshots() = manifest;
    }
  });
  return absl::OkStatus();
}

absl::Status Node::VerifySnapshot(const Call& call, const v1::SnapshotRequest& request,
                                  v1::Manifest& response) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kOperator));
  ASSIGN_OR_RETURN(response,
                   who.leader->snapshots().Verify(who.job, request.name(), Patience(call)));
  return absl::OkStatus();
}

absl::Status Node::RemoveSnapshot(const Call& call, const v1::SnapshotRequest& request,
                                  v1::Manifest& response) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kOperator));
  const absl::StatusOr<v1::Manifest> removed =
      who.leader->snapshots().Remove(who.job, request.name(), request.id(), Patience(call));
  if (removed.ok()) response = *removed;
  return Audit(call, request.caller(), who, "removed snapshot " + Quoted(request.name()),
               removed.status());
}

absl::Status Node::Restore(const Call& call, const v1::RestoreRequest& request,
                           v1::RestoreResponse& /*response*/) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kOperator));
  const std::string deed = absl::StrCat(
      "restored ", request.has_uploaded() ? "an uploaded copy of " : "", "snapshot ",
      Quoted(request.has_uploaded() ? request.uploaded().name() : request.name()),
      request.prefix().empty() ? "" : ", in the names that start with " + Quoted(request.prefix()),
      request.has_shard() ? absl::StrCat(", on shard ", request.shard()) : "");
  return Audit(call, request.caller(), who, deed,
               who.leader->restores().Restore(who.job, request, Patience(call)));
}

absl::Status Node::Resize(const Call& call, const v1::ResizeRequest& request,
                          v1::ResizePlan& response) {
  // It concerns every job.
  RETURN_IF_ERROR(access_->Check(call.token, Role::kOperator, "").status());
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kOperator));
  if (who.leader->resizer() == nullptr) {
    return absl::FailedPreconditionError(
        "only a cluster with --etcd can be resized while it runs. Otherwise, run `paramctl "
        "snapshot "
        "save NAME --to DIR`, and `paramctl snapshot restore --from DIR` on a new cluster");
  }
  absl::Status status = who.leader->resizer()->Resize(request, Patience(call), response);
  if (response.moves().empty() || request.dry_run()) return status;
  return Audit(call, request.caller(), who,
               absl::StrCat("resized the cluster to ", request.shards(), " shards"),
               std::move(status));
}

absl::Status Node::ReadPart(const Call& call, const v1::ReadPartRequest& request,
                            v1::PartChunk& response) {
  ASSIGN_OR_RETURN(const Admitted who, Admit(call, request.caller(), Role::kReader));
  v1::Manifest named;
  who.shard().ledger().Read([&](const v1::Ledger& ledger) {
    const v1::Manifest* manifest = FindSnapshot(ledger, request.snapshot());
    for (const v1::Manifest& listed : ledger.snapshots()) {
      if (IsKnownAs(listed, request.snapshot())) manifest = &listed;
    }
    if (manifest == nullptr || manifest->job() != who.job) return;
    named.set_job(manifest->job());
    named.set_name(manifest->name());
    named.set_id(manifest->id());
  });
  if (named.id() == 0) return absl::NotFoundError("the snapshot has been removed");
  ASSIGN_OR_RETURN(const absl::Cord chunk, Archive::ReadChunk(runtime_.data, named, request.part(),
                                                              request.offset(), request.bytes()));
  response.set_data(chunk);
  return absl::OkStatus();
}

absl::Status Node::WritePart(const Call& call, const v1::PartChunk& request,
                             v1::WritePartResponse& /*response*/) {
  ASSIGN_OR_RETURN(const Admitted who, Admit(call, request.caller(), Role::kOperator));
  return who.shard().core().archive.Receive(who.job, request.restore(), request.part(),
                                            request.offset(), request.data());
}

}  // namespace paramd
