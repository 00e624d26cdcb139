// The clients' calls: each checks its caller, and goes to the part of the node that does the work.

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/cords.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "server/cluster/node.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

// How long a call may wait. It ends before the caller's deadline, so that the caller learns what it
// was waiting for, and soon enough that no thread is long kept for a caller that has gone.
absl::Time Patience(const Call& call, absl::Duration most = absl::Seconds(5)) {
  const absl::Time now = absl::Now();
  return now + std::min(most, (call.deadline - now) / 2);
}

absl::StatusOr<std::string> JobOf(const v1::Caller& caller) {
  RETURN_IF_ERROR(CheckProtocol(caller.protocol()));
  if (!caller.name().empty())
    RETURN_IF_ERROR(Within("the caller's name", CheckTensorName(caller.name())));
  if (caller.job().empty()) return std::string(kDefaultJob);
  RETURN_IF_ERROR(CheckPlainName("job", caller.job()));
  return caller.job();
}

}  // namespace

absl::StatusOr<std::string> Node::Admit(const Call& call, const v1::Caller& caller) const {
  ASSIGN_OR_RETURN(std::string job, JobOf(caller));
  RETURN_IF_ERROR(shard_->AwaitServing(Patience(call, absl::Seconds(1))));
  return job;
}

absl::StatusOr<std::string> Node::AdmitToLeader(const Call& call, const v1::Caller& caller) const {
  if (options_.shard == 0) return Admit(call, caller);
  return absl::FailedPreconditionError(
      absl::StrCat("this call goes to the leader, ", options_.Label(0)));
}

absl::Status Node::GetCluster(const Call& call, const v1::GetClusterRequest& request,
                              v1::Cluster& response) {
  ASSIGN_OR_RETURN(const std::string job, Admit(call, request.caller()));
  response.set_protocol(kProtocolVersion);
  response.mutable_shards()->Assign(options_.peers.begin(), options_.peers.end());
  response.set_self(options_.shard);
  for (uint32_t shard = 0; shard < options_.shards(); ++shard) {
    response.mutable_slots()->Resize(
        static_cast<int>(SlotRange::OfShard(shard, options_.shards()).end), shard);
  }
  response.set_epoch(1);
  shard_->ReadLedger([&](const v1::Ledger& ledger) {
    if (ledger.losses().contains(job)) *response.mutable_loss() = ledger.losses().at(job);
  });
  return absl::OkStatus();
}

absl::Status Node::Create(const Call& call, const v1::CreateRequest& request,
                          v1::CreateResponse& response) {
  ASSIGN_OR_RETURN(const std::string job, AdmitToLeader(call, request.caller()));
  return registrar_->Create(job, request, Patience(call), response);
}

absl::Status Node::Remove(const Call& call, const v1::RemoveRequest& request,
                          v1::RemoveResponse& /*response*/) {
  ASSIGN_OR_RETURN(const std::string job, AdmitToLeader(call, request.caller()));
  return registrar_->Remove(job, request, Patience(call));
}

absl::Status Node::Describe(const Call& call, const v1::DescribeRequest& request,
                            v1::DescribeResponse& response) {
  ASSIGN_OR_RETURN(const std::string job, Admit(call, request.caller()));
  return shard_->job(job).Describe(request, Patience(call), response);
}

absl::Status Node::Push(const Call& call, const v1::PushRequest& request, v1::Values& response) {
  ASSIGN_OR_RETURN(const std::string job, Admit(call, request.caller()));
  const absl::Status status = shard_->job(job).Push(request, call.route, Patience(call), response);
  if (!absl::IsInvalidArgument(status)) return status;
  const std::string& name = request.caller().name();
  const std::string message = absl::StrFormat(
      "refused a push from %s%s%s: %s", name.empty() ? "" : Quoted(name) + " at ", call.address,
      request.trainer() == 0 ? "" : absl::StrFormat(" (trainer %016x)", request.trainer()),
      status.message());
  spdlog::warn("job {}: {}", Quoted(job), message);
  return absl::InvalidArgumentError(message);
}

absl::Status Node::Pull(const Call& call, const v1::PullRequest& request, v1::Values& response) {
  ASSIGN_OR_RETURN(const std::string job, Admit(call, request.caller()));
  return shard_->job(job).Pull(request, call.route, Patience(call), response);
}

absl::Status Node::Exchange(const Call& call, const v1::ExchangeRequest& request,
                            v1::Values& response) {
  return request.has_push() ? Push(call, request.push(), response)
                            : Pull(call, request.pull(), response);
}

absl::Status Node::AdmitPipe(const Call& call, const v1::Caller& caller) {
  return Admit(call, caller).status();
}

absl::Status Node::Heartbeat(const Call& call, const v1::HeartbeatRequest& request,
                             v1::HeartbeatResponse& /*response*/) {
  ASSIGN_OR_RETURN(const std::string job, AdmitToLeader(call, request.caller()));
  if (!shard_->job(job).Hear(request.trainer(), request.wish())) return absl::OkStatus();
  return referee_->Review(job, {}, Patience(call));
}

absl::Status Node::GetStatus(const Call& /*call*/, const v1::StatusRequest& request,
                             v1::ShardStatus& response) {
  ASSIGN_OR_RETURN(const std::string job, JobOf(request.caller()));
  response = shard_->Status(job);
  const absl::MutexLock lock(mu_);
  response.set_snapshot_error(snapshot_error_);
  return absl::OkStatus();
}

absl::Status Node::Set(const Call& call, const v1::SetRequest& request, v1::SetResponse& response) {
  ASSIGN_OR_RETURN(const std::string job, AdmitToLeader(call, request.caller()));
  return registrar_->Set(job, request, Patience(call), response);
}

absl::Status Node::Digest(const Call& call, const v1::DigestRequest& request,
                          v1::DigestResponse& response) {
  ASSIGN_OR_RETURN(const std::string job, AdmitToLeader(call, request.caller()));
  ASSIGN_OR_RETURN(*response.mutable_digest(), snapshots_->Digest(job, Patience(call)));
  return absl::OkStatus();
}

absl::Status Node::SaveSnapshot(const Call& call, const v1::SnapshotRequest& request,
                                v1::Manifest& response) {
  ASSIGN_OR_RETURN(const std::string job, AdmitToLeader(call, request.caller()));
  ASSIGN_OR_RETURN(response, snapshots_->Save(job, request, Patience(call)));
  return absl::OkStatus();
}

absl::Status Node::ListSnapshots(const Call& call, const v1::SnapshotRequest& request,
                                 v1::SnapshotList& response) {
  ASSIGN_OR_RETURN(const std::string job, AdmitToLeader(call, request.caller()));
  shard_->ReadLedger([&](const v1::Ledger& ledger) {
    for (const v1::Manifest& manifest : ledger.snapshots()) {
      if (manifest.job() == job) *response.add_snapshots() = manifest;
    }
  });
  return absl::OkStatus();
}

absl::Status Node::VerifySnapshot(const Call& call, const v1::SnapshotRequest& request,
                                  v1::Manifest& response) {
  ASSIGN_OR_RETURN(const std::string job, AdmitToLeader(call, request.caller()));
  ASSIGN_OR_RETURN(response, snapshots_->Verify(job, request.name(), Patience(call)));
  return absl::OkStatus();
}

absl::Status Node::RemoveSnapshot(const Call& call, const v1::SnapshotRequest& request,
                                  v1::Manifest& response) {
  ASSIGN_OR_RETURN(const std::string job, AdmitToLeader(call, request.caller()));
  ASSIGN_OR_RETURN(response, snapshots_->Remove(job, request.name(), request.id(), Patience(call)));
  return absl::OkStatus();
}

absl::Status Node::Restore(const Call& call, const v1::RestoreRequest& request,
                           v1::RestoreResponse& /*response*/) {
  ASSIGN_OR_RETURN(const std::string job, AdmitToLeader(call, request.caller()));
  return snapshots_->Restore(job, request, Patience(call));
}

absl::Status Node::ReadPart(const Call& call, const v1::ReadPartRequest& request,
                            v1::PartChunk& response) {
  ASSIGN_OR_RETURN(const std::string job, Admit(call, request.caller()));
  if (request.bytes() > kMaxPartChunkBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("a chunk is ", HumanBytes(kMaxPartChunkBytes), " at most"));
  }
  const Archive& archive = shard_->archive();
  Path directory;
  shard_->ReadLedger([&](const v1::Ledger& ledger) {
    const v1::Manifest* manifest = FindSnapshot(ledger, request.snapshot());
    if (manifest != nullptr && manifest->job() == job) directory = archive.Directory(*manifest);
  });
  if (directory.empty()) return absl::NotFoundError("the snapshot has been removed");
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source,
                   archive.fs().OpenToRead(PartPath(directory, options_.shard)));
  Buffer chunk(request.bytes());
  RETURN_IF_ERROR(source->ReadAt(request.offset(), {chunk.data(), chunk.size()}));
  response.set_data(std::move(chunk).ToCord());
  return absl::OkStatus();
}

absl::Status Node::WritePart(const Call& call, const v1::PartChunk& request,
                             v1::WritePartResponse& /*response*/) {
  ASSIGN_OR_RETURN(const std::string job, Admit(call, request.caller()));
  return shard_->archive().Receive(job, request.restore(), request.part(), request.offset(),
                                   request.data());
}

}  // namespace paramd
