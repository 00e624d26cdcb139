#include "server/host/shard_host.h"

#include <tuple>

#include "proto/base/environment.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

using Request = v1::PeerRequest;

constexpr absl::Duration kJoinTimeout = absl::Seconds(10);

}  // namespace

ShardHost::ShardHost(NodeOptions options, Runtime& runtime, Network& network, Pool* pool)
    : options_(std::move(options)),
      runtime_(runtime),
      pool_(pool),
      peers_(options_, network, MapSource(options_, pool)),
      receiver_([this](const v1::Event& event) { return shard_->Replay(event); }, /*stages=*/true,
                [this] { return shard_->progress().done() + shard_->budget().used(); }) {}

absl::StatusOr<std::shared_ptr<ShardHost>> ShardHost::Open(NodeOptions options, Runtime& runtime,
                                                           Network& network, Pool* pool,
                                                           bool standby) {
  std::shared_ptr<ShardHost> shard_host(new ShardHost(std::move(options), runtime, network, pool));
  const NodeOptions& kept = shard_host->options_;
  PeerClients& peers = shard_host->peers_;
  ASSIGN_OR_RETURN(shard_host->shard_, Shard::Open(kept, runtime, peers, standby));
  Shard& shard = *shard_host->shard_;
  if (pool != nullptr)
    shard_host->part_fetcher_ = std::make_unique<PartFetcher>(kept, shard, peers, *pool);
  shard_host->coordinator_ = std::make_unique<Coordinator>(kept, shard, peers);
  Coordinator& coordinator = *shard_host->coordinator_;
  coordinator.ask_self = [self = shard_host.get()](const Request& request,
                                                   v1::PeerResponse& response) {
    return self->HandlePeer(request, absl::InfiniteFuture(), response);
  };
  shard_host->catalog_service_ = std::make_unique<CatalogService>(kept, shard, coordinator);
  shard_host->backups_ = std::make_unique<Backups>(shard, coordinator);
  shard_host->snapshots_ = std::make_unique<Snapshots>(kept, coordinator, *shard_host->backups_);
  shard_host->chores_ =
      std::make_unique<Chores>(kept, shard, *shard_host->catalog_service_, *shard_host->snapshots_,
                               *shard_host->backups_, shard_host->halted_);
  shard_host->team_monitor_ = std::make_unique<TeamMonitor>(kept, shard, coordinator, peers);
  if (pool != nullptr) {
    shard_host->resizer_ = std::make_unique<Resizer>(*pool, shard, coordinator,
                                                     *shard_host->snapshots_, shard_host->halted_);
  }
  return shard_host;
}

void ShardHost::Promote() {
  receiver_.Refuse(absl::FailedPreconditionError("the standby has taken over"));
  receiver_.AwaitStale();
  shard_->Promote();
}

void ShardHost::Start(uint64_t term, std::function<void()> on_serving) {
  const MutexLock lock(life_);
  if (!threads_.empty() || halted_.notified()) return;
  if (index() == kLeader) peers_.set_term(term);
  threads_.emplace_back([this, on_serving = std::move(on_serving)] { StayJoined(on_serving); });
  threads_.emplace_back([this] { team_monitor_->Watch(halted_); });
  if (index() != kLeader) return;
  for (const auto chore :
       {&Chores::SavePeriodically, &Chores::BackUpWhenDue, &Chores::DropLapsedDrafts})
    threads_.emplace_back([this, chore] { (*chores_.*chore)(); });
}

void ShardHost::Halt() {
  const MutexLock lock(life_);
  if (halted_.notified() || shard_ == nullptr) return;
  halted_.Notify();
  shard_->Interrupt();
  peers_.Close();
  threads_.clear();
}

absl::Status ShardHost::WriteState(absl::Duration disk_timeout) {
  // The work that is under way ends first, and soon if it is stuck on the disk.
  Halt();
  shard_->Retire();
  runtime_.data.calls().SetTimeout(disk_timeout);
  return shard_->Shutdown();
}

absl::Status ShardHost::AskToRejoin() {
  const absl::Time deadline = Now() + kJoinTimeout;
  if (index() == kLeader) return Rejoin(deadline);
  Request request;
  request.mutable_join();
  if (pool_ != nullptr) *request.mutable_map() = *pool_->map();
  v1::PeerResponse response;
  return Within("the leader, " + peers_.Label(kLeader),
                peers_.Call(kLeader, std::move(request), deadline + absl::Seconds(1), response));
}

void ShardHost::StayJoined(const std::function<void()>& on_serving) {
  constexpr absl::Duration kFirstPause = absl::Milliseconds(10);
  absl::Duration pause = kFirstPause;

  bool announced = false;
  while (true) {
    if (!announced && shard_->AwaitServing(absl::InfinitePast()).ok()) {
      on_serving();
      announced = true;
    }
    // Another shard's request can have settled this one too.
    const bool waits = shard_->NeedsRejoin();
    if (!waits) runtime_.problems.Set(v1::Problem::CLUSTER, absl::OkStatus());
    // Until the announcement, it must not sleep on a shard that has just begun to serve.
    const bool may_sleep = announced && runtime_.problems.Get(v1::Problem::CLUSTER).ok();
    if (may_sleep ? !shard_->AwaitNeedForLeader() : halted_.notified()) return;
    const absl::Status status = AskToRejoin();
    if (status.ok()) {
      pause = kFirstPause;
      // The leader's map may not give this process a shard, not yet or no longer.
      if (shard_->NeedsRejoin()) halted_.WaitFor(10 * kFirstPause);
      continue;
    }
    shard_->SetObstacle(status);
    pause = std::min(2 * pause, absl::Milliseconds(250));
    // Peers that are started together are a little apart, which is no news.
    if (halted_.notified()) return;
    if (!absl::IsUnavailable(status) || pause >= absl::Milliseconds(250))
      runtime_.problems.Set(v1::Problem::CLUSTER, status);
    if (halted_.WaitFor(pause)) return;
  }
}

absl::Status ShardHost::Rejoin(absl::Time deadline) {
  // Every turn starts by having the shards rejoin, if it needs that.
  return coordinator_->Turn("having the shards rejoin", std::min(deadline, Now() + kJoinTimeout),
                            [] { return absl::OkStatus(); });
}

absl::Status ShardHost::Stock(const Request::Fetch& fetch) {
  if (pool_ == nullptr) return absl::OkStatus();
  absl::Status own = part_fetcher_->Fetch(fetch);
  const std::shared_ptr<LogShipper> shipper = shard_->shipper();
  if (shipper == nullptr || !shipper->required()) return own;
  Request request;
  *request.mutable_fetch() = fetch;
  v1::PeerResponse response;
  // A full disk there must not stop saves here, nor cost the shard its standby.
  const absl::Status status = shipper->Ask(request, response);
  if (!shipper->closed()) runtime_.problems.Set(v1::Problem::STANDBY_SNAPSHOTS, status);
  return own;
}

absl::Status ShardHost::CompareDigests(const Request& finish, v1::PeerResponse& response) {
  const std::shared_ptr<LogShipper> shipper = shard_->shipper();
  Request request;
  request.set_serial(finish.serial());
  request.mutable_finish();
  v1::PeerResponse theirs;
  // It has none if it was still being seeded at the cut.
  if (response.has_part() || shipper == nullptr || !shipper->required() ||
      !shipper->Ask(request, theirs).ok())
    return absl::OkStatus();
  const auto sums = [](const v1::PeerResponse& found) {
    return std::tuple(found.digest_high(), found.digest_low(), found.digest_counts());
  };
  response.set_standby_agrees(sums(theirs) == sums(response));
  if (response.standby_agrees()) return absl::OkStatus();
  absl::Status differs = absl::InternalError("the standby's copy differs, and is made afresh");
  shipper->Fail(differs);
  return differs;
}

absl::Status ShardHost::HandleAsStandby(const Request& request, v1::PeerResponse& response) {
  if (request.standby() != id()) return absl::UnavailableError("it is not that standby");
  if (request.has_fetch()) return part_fetcher_->Fetch(request.fetch());
  if (request.has_finish()) return shard_->Handle(request, response);
  return receiver_.Take(request.log_batch(), response);
}

absl::Status ShardHost::HandlePeer(const Request& request, absl::Time deadline,
                                   v1::PeerResponse& response) {
  if (request.standby() != 0) return HandleAsStandby(request, response);
  if (pool_ != nullptr && (request.to() != index() || shard_->is_standby()))
    return absl::UnavailableError("it is not that shard's primary");
  switch (request.request_case()) {
    case Request::kFetch:
      return Stock(request.fetch());
    case Request::kFinish:
      RETURN_IF_ERROR(shard_->Handle(request, response));
      return CompareDigests(request, response);
    case Request::kJoin:
    case Request::kReview:
      break;
    default:
      return shard_->Handle(request, response);
  }
  if (index() != kLeader) return absl::FailedPreconditionError("this shard is not the leader");
  if (request.has_join()) return Rejoin(deadline);
  return team_monitor_->Review(request.review().job(), request.review().overdue(), deadline,
                               /*in_any_case=*/request.review().overdue().empty());
}

}  // namespace paramd
