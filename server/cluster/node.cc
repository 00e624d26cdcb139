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
namespace {

constexpr absl::Duration kJoinTimeout = absl::Seconds(10);

}  // namespace

absl::StatusOr<std::unique_ptr<Node>> Node::Open(NodeOptions options, FileSystem& fs,
                                                 Network& network) {
  std::unique_ptr<Node> node(new Node(std::move(options), network));
  ASSIGN_OR_RETURN(node->access_, Access::Open(node->options_.credentials));
  ASSIGN_OR_RETURN(node->shard_, Shard::Open(node->options_, fs));
  node->coordinator_ = std::make_unique<Coordinator>(node->options_, *node->shard_, network);
  node->registrar_ =
      std::make_unique<Registrar>(node->options_, *node->shard_, *node->coordinator_);
  node->snapshots_ = std::make_unique<Snapshots>(node->options_, *node->coordinator_);
  node->referee_ =
      std::make_unique<Referee>(node->options_, *node->shard_, *node->coordinator_, network);
  return node;
}

Node::~Node() {
  if (shard_ != nullptr) Halt();
}

void Node::Start(std::function<void()> on_serving) {
  joiner_ = std::thread([this, on_serving = std::move(on_serving)] { StayJoined(on_serving); });
  watcher_ = std::thread([this] { referee_->Watch(halted_); });
  if (options_.shard == kLeader && options_.snapshot_interval > absl::ZeroDuration()) {
    saver_ = std::thread([this] { SavePeriodically(); });
  }
}

void Node::Halt() {
  if (halted_.HasBeenNotified()) return;
  halted_.Notify();
  shard_->Interrupt();
  network_.Close();
  for (std::thread* thread : {&joiner_, &saver_, &watcher_}) {
    if (thread->joinable()) thread->join();
  }
}

absl::Status Node::Stop() {
  Halt();
  return shard_->Shutdown();
}

absl::Status Node::AskToSettle() {
  v1::PeerRequest request;
  request.mutable_join();
  Sign(options_, request);
  v1::PeerResponse response;
  const Call call{.deadline = absl::Now() + kJoinTimeout};
  if (options_.shard == kLeader) return Settle(call.deadline);
  return Within("the leader, " + options_.Label(kLeader),
                network_.Call(kLeader, request, call.deadline + absl::Seconds(1), response));
}

void Node::StayJoined(const std::function<void()>& on_serving) {
  constexpr absl::Duration kFirstPause = absl::Milliseconds(10);
  absl::Duration pause = kFirstPause;
  absl::Status reported;
  bool announced = false;
  while (true) {
    if (!announced && shard_->AwaitServing(absl::InfinitePast()).ok()) {
      on_serving();
      announced = true;
    }
    // Until the announcement, it must not sleep on a shard that has just begun to serve.
    if (announced ? !shard_->AwaitNeedForLeader() : halted_.HasBeenNotified()) return;
    const absl::Status status = AskToSettle();
    if (status.ok()) {
      pause = kFirstPause;
      reported = status;
      continue;
    }
    shard_->SetObstacle(status);
    pause = std::min(2 * pause, absl::Milliseconds(250));
    // Peers that are started together are a little apart, which is no news.
    if (status != reported && (!absl::IsUnavailable(status) || pause >= absl::Milliseconds(250))) {
      spdlog::warn("waiting for the cluster: {}", status.message());
      reported = status;
    }
    if (halted_.WaitForNotificationWithTimeout(pause)) return;
  }
}

void Node::SavePeriodically() {
  for (absl::Duration pause = options_.snapshot_interval;
       !halted_.WaitForNotificationWithTimeout(pause);) {
    const absl::Time start = absl::Now();
    const absl::Status status = snapshots_->SaveChangedJobs();
    if (halted_.HasBeenNotified()) return;
    if (!status.ok()) spdlog::error("automatic snapshot: {}", status.message());
    const absl::Duration wanted = status.ok()
                                      ? options_.snapshot_interval
                                      : std::min(options_.snapshot_interval, absl::Seconds(30));
    pause =
        std::max(wanted, 9 * (absl::Now() - start));  // Saving takes a tenth of the time at most.
    const absl::MutexLock lock(mu_);
    snapshot_failures_ += status.ok() ? 0 : 1;
    snapshot_error_ = status.message();
  }
}

absl::Status Node::HandlePeer(const Call& call, const v1::PeerRequest& request,
                              v1::PeerResponse& response) {
  RETURN_IF_ERROR(access_->Check(call.token, Role::kShard, "").status());
  absl::Status mismatch = CheckProtocol(request.protocol());
  if (!std::ranges::equal(request.shards(), options_.peers)) {
    mismatch.Update(absl::FailedPreconditionError(absl::StrFormat(
        "the --peers lists disagree: %s has %s, and the shard that called it has %s",
        options_.peers[options_.shard], absl::StrJoin(options_.peers, ","),
        Quoted(absl::StrJoin(request.shards(), ",")))));
  }
  if (!mismatch.ok()) {
    const absl::MutexLock lock(mu_);
    if (std::exchange(last_peer_error_, mismatch.message()) != mismatch.message()) {
      spdlog::error("{}", mismatch.message());
    }
    return mismatch;
  }
  if (request.has_oversee()) {
    *response.mutable_overview() = OwnOverview(/*lists=*/true);
    return absl::OkStatus();
  }
  if (!request.has_join() && !request.has_review()) return shard_->Handle(request, response);
  if (options_.shard != kLeader)
    return absl::FailedPreconditionError("this shard is not the leader");
  if (request.has_review())
    return referee_->Review(request.review().job(), request.review().overdue(), call.deadline,
                            /*in_any_case=*/request.review().overdue().empty());
  return Settle(call.deadline);
}

absl::Status Node::Settle(absl::Time deadline) {
  // Every turn starts by settling the cluster, if it needs that.
  return coordinator_->Turn("settling the cluster", std::min(deadline, absl::Now() + kJoinTimeout),
                            [] { return absl::OkStatus(); });
}

}  // namespace paramd
