// A node's life, and its dealings with its peers. node_calls.cc has the clients' calls.

#include "server/cluster/node.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "spdlog/spdlog.h"

namespace paramd {

absl::StatusOr<std::unique_ptr<Node>> Node::Open(NodeOptions options, FileSystem& fs,
                                                 Network& network, Registry* registry) {
  std::unique_ptr<Node> node(new Node(std::move(options)));
  const NodeOptions& kept = node->options_;
  ASSIGN_OR_RETURN(node->access_, Access::Open(kept.credentials));
  ASSIGN_OR_RETURN(const v1::Ledger ledger, Shard::Inspect(kept, fs));
  Pool* pool = nullptr;
  if (kept.pooled()) {
    node->member_ = std::make_unique<Member>(kept, fs, network, *registry, ledger.cluster());
    pool = &node->member_->pool();
  } else {
    ASSIGN_OR_RETURN(node->tenure_, Tenure::Open(kept, fs, network, pool, 0, /*standby=*/false));
  }
  node->roster_ = std::make_unique<Roster>(kept, network, MapSource(kept, pool));
  return node;
}

Node::~Node() = default;

void Node::Start(std::function<void(bool)> on_health) {
  if (member_ != nullptr) {
    member_->Start(std::move(on_health));
  } else {
    tenure_->Start(0, [on_health = std::move(on_health)] { on_health(true); });
  }
}

absl::Status Node::Stop() {
  if (member_ != nullptr) return member_->Stop();
  tenure_->Halt();
  return tenure_->shard().Shutdown();
}

absl::Status Node::CheckPeer(const v1::PeerRequest& request) {
  absl::Status mismatch = CheckProtocol(request.protocol());
  if (!std::ranges::equal(request.shards(), options_.peers)) {
    mismatch.Update(absl::FailedPreconditionError(absl::StrFormat(
        "the --peers lists disagree: %s has %s, and the shard that called it has %s",
        options_.pooled() ? options_.pool.address : options_.peers[options_.shard],
        options_.pooled() ? "--etcd" : absl::StrJoin(options_.peers, ","),
        request.shards().empty() ? "--etcd" : Quoted(absl::StrJoin(request.shards(), ",")))));
  }
  if (mismatch.ok()) {
    return request.cluster() == roster_->map()->cluster()
               ? mismatch
               : absl::UnavailableError("it is not part of this cluster");
  }
  const absl::MutexLock lock(mu_);
  if (std::exchange(last_peer_error_, mismatch.message()) != mismatch.message())
    spdlog::error("{}", mismatch.message());
  return mismatch;
}

absl::Status Node::HandlePeer(const Call& call, const v1::PeerRequest& request,
                              v1::PeerResponse& response) {
  RETURN_IF_ERROR(access_->Check(call.token, Role::kShard, "").status());
  RETURN_IF_ERROR(CheckPeer(request));
  if (request.has_oversee()) {
    *response.mutable_overview() = OwnOverview(/*lists=*/true);
    return absl::OkStatus();
  }
  if (member_ != nullptr && request.has_map()) member_->pool().Learn(request.map());
  const std::shared_ptr<Tenure> own = tenure();
  if (own == nullptr) return absl::UnavailableError("it holds no shard");
  absl::Status status = own->HandlePeer(request, call.deadline, response);
  if (member_ != nullptr && own->follower().handed_over()) member_->Wake();
  return status;
}

}  // namespace paramd
