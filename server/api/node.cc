// A node's life, and its dealings with its peers. node_calls.cc has the clients' calls.

#include "server/api/node.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "server/shard/shard_status.h"
#include "spdlog/spdlog.h"

namespace paramd {

namespace {

// Once the process is stopping, work that is under way gives up on a disk after this time.
constexpr absl::Duration kStuckWork = absl::Seconds(2);

}  // namespace

absl::StatusOr<std::unique_ptr<Node>> Node::Open(NodeOptions options, Runtime& runtime,
                                                 Network& network, MetadataStore* store) {
  std::unique_ptr<Node> node(new Node(std::move(options), runtime));
  const NodeOptions& kept = node->options_;
  ASSIGN_OR_RETURN(node->access_, Access::Open(kept.credentials));
  ASSIGN_OR_RETURN(const DirectoryContents contents, InspectDirectory(kept, runtime));
  Pool* pool = nullptr;
  if (kept.pooled()) {
    node->pool_agent_ = std::make_unique<PoolAgent>(kept, runtime, network, *store, contents);
    pool = &node->pool_agent_->pool();
  } else {
    ASSIGN_OR_RETURN(node->shard_host_,
                     ShardHost::Open(kept, runtime, network, pool, /*standby=*/false));
  }
  node->peers_ = std::make_unique<PeerClients>(kept, network, MapSource(kept, pool));
  return node;
}

Node::~Node() { stopping_.Notify(); }

void Node::Start(std::function<void(bool)> on_health) {
  health_mu_.lock();
  on_health_ = std::move(on_health);
  health_mu_.unlock();
  checkups_ = Task([this] { RunCheckups(); });
  if (pool_agent_ != nullptr) {
    pool_agent_->Start([this](bool ready) { UpdateHealth(ready); });
  } else {
    shard_host_->Start(0, [this] { UpdateHealth(/*ready=*/true); });
  }
}

void Node::UpdateHealth(std::optional<bool> ready) {
  const MutexLock lock(health_mu_);
  ready_ = ready.value_or(ready_);
  if (on_health_)
    on_health_(ready_ && !stopping_.notified() && runtime_.problems.Get(v1::Problem::DISK).ok());
}

void Node::RunCheckups() {
  bool was_full = false;
  while (!stopping_.WaitFor(options_.disk_timeout / 10)) {
    const absl::Status probed = runtime_.data.Probe();
    const std::shared_ptr<ShardHost> own = shard_host();
    const absl::Status room =
        own == nullptr ? absl::OkStatus() : CheckRoomForStop(own->shard().core());
    for (const JobPtr& job : own == nullptr ? std::vector<JobPtr>() : own->shard().jobs())
      job->pushes().ReleaseIdleRoom();
    // A stop changes the timeout.
    if (stopping_.notified()) return;
    // A save that does not fit fills the disk for a moment, and then deletes what it has written.
    const bool full = absl::IsResourceExhausted(probed);
    if (std::exchange(was_full, full) || !full) runtime_.problems.Set(v1::Problem::DISK, probed);
    runtime_.problems.Set(v1::Problem::STOP_ROOM, room);
    UpdateHealth();
  }
}

absl::Status Node::Stop() {
  stopping_.Notify();
  UpdateHealth();
  // Work that is stuck on a disk must not hold up the hand-over, or the write of the state.
  for (Disk* disk : {&runtime_.data, &runtime_.backup})
    disk->calls().SetTimeout(std::min(options_.disk_timeout, kStuckWork));
  return pool_agent_ != nullptr ? pool_agent_->Stop()
                                : shard_host_->WriteState(options_.stop_timeout());
}

absl::Status Node::CheckPeer(const v1::PeerRequest& request) {
  absl::Status mismatch = CheckProtocol(request.protocol());
  if (!std::ranges::equal(request.shards(), options_.peers)) {
    mismatch.Update(absl::FailedPreconditionError(absl::StrFormat(
        "the --peers lists disagree: %s has %s, and the shard that called it has %s",
        options_.address(), options_.pooled() ? "--etcd" : absl::StrJoin(options_.peers, ","),
        request.shards().empty() ? "--etcd" : Quoted(absl::StrJoin(request.shards(), ",")))));
  }
  if (mismatch.ok()) {
    return request.cluster() == peers_->map()->cluster()
               ? mismatch
               : absl::UnavailableError("it is not part of this cluster");
  }
  const MutexLock lock(mu_);
  if (std::exchange(last_peer_error_, mismatch.message()) != mismatch.message())
    spdlog::error("{}", mismatch.message());
  return mismatch;
}

absl::Status Node::HandlePeer(const Call& call, const v1::PeerRequest& request,
                              v1::PeerResponse& response) {
  RETURN_IF_ERROR(access_->Check(call.token, Role::kShard, "").status());
  RETURN_IF_ERROR(CheckPeer(request));
  return VisitRequest(request, [&]<typename Kind>(const Kind& kind) {
    ReplyTo<Kind> reply;
    if constexpr (PeerCall<Kind>::kRecipient == Recipient::kProcess) {
      RETURN_IF_ERROR(Answer(kind, reply));
    } else {
      RETURN_IF_ERROR(AnswerAsShard(request, call.deadline, reply));
    }
    // The response has no fields of its own, so it keeps those of the reply as they are.
    return response.ParseFromString(SerializeSorted(reply))
               ? absl::OkStatus()
               : absl::ResourceExhaustedError("the reply is too large");
  });
}

absl::Status Node::Answer(const v1::PeerRequest::Oversee& /*request*/, v1::OverseeReply& reply) {
  *reply.mutable_overview() = OwnOverview(/*lists=*/true);
  return absl::OkStatus();
}

absl::Status Node::Answer(const v1::PeerRequest::CheckDisk& /*request*/,
                          v1::CheckDiskReply& reply) {
  reply.set_disk_error(runtime_.CheckDisk().message());
  return absl::OkStatus();
}

absl::Status Node::Answer(const v1::PeerRequest::ReadPart& request, v1::ReadPartReply& reply) {
  ASSIGN_OR_RETURN(const absl::Cord chunk,
                   Archive::ReadChunk(runtime_.data, request.manifest(), request.part(),
                                      request.offset(), request.bytes()));
  reply.set_chunk(chunk);
  return absl::OkStatus();
}

absl::Status Node::AnswerAsShard(const v1::PeerRequest& request, absl::Time deadline,
                                 google::protobuf::MessageLite& reply) {
  if (pool_agent_ != nullptr && request.has_map()) pool_agent_->pool().Learn(request.map());
  const std::shared_ptr<ShardHost> own = shard_host();
  if (own == nullptr) return absl::UnavailableError("it holds no shard");
  absl::Status status = own->Handle(request, deadline, reply);
  if (pool_agent_ != nullptr && own->receiver().handed_over()) pool_agent_->Wake();
  return status;
}

}  // namespace paramd
