#include "server/cluster/tenure.h"

#include <tuple>

#include "proto/base/environment.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

using Request = v1::PeerRequest;

constexpr absl::Duration kJoinTimeout = absl::Seconds(10);

}  // namespace

Tenure::Tenure(NodeOptions options, Runtime& runtime, Network& network, Pool* pool)
    : options_(std::move(options)),
      runtime_(runtime),
      pool_(pool),
      roster_(options_, network, MapSource(options_, pool)),
      follower_([this](const v1::Event& event) { return shard_->Replay(event); }, /*stages=*/true,
                [this] { return shard_->progress().done() + shard_->budget().used(); }) {}

absl::StatusOr<std::shared_ptr<Tenure>> Tenure::Open(NodeOptions options, Runtime& runtime,
                                                     Network& network, Pool* pool, bool standby) {
  std::shared_ptr<Tenure> tenure(new Tenure(std::move(options), runtime, network, pool));
  const NodeOptions& kept = tenure->options_;
  Roster& roster = tenure->roster_;
  ASSIGN_OR_RETURN(tenure->shard_, Shard::Open(kept, runtime, roster, standby));
  Shard& shard = *tenure->shard_;
  tenure->fetcher_ = std::make_unique<Fetcher>(kept, shard, roster);
  tenure->coordinator_ = std::make_unique<Coordinator>(kept, shard, roster);
  Coordinator& coordinator = *tenure->coordinator_;
  coordinator.ask_self = [self = tenure.get()](const Request& request, v1::PeerResponse& response) {
    return self->HandlePeer(request, absl::InfiniteFuture(), response);
  };
  tenure->registrar_ = std::make_unique<Registrar>(kept, shard, coordinator);
  tenure->backups_ = std::make_unique<Backups>(shard, coordinator);
  tenure->snapshots_ = std::make_unique<Snapshots>(kept, coordinator, *tenure->backups_);
  tenure->chores_ = std::make_unique<Chores>(kept, shard, *tenure->registrar_, *tenure->snapshots_,
                                             *tenure->backups_, tenure->halted_);
  tenure->referee_ = std::make_unique<Referee>(kept, shard, coordinator, roster);
  if (pool != nullptr) {
    tenure->resizer_ =
        std::make_unique<Resizer>(*pool, shard, coordinator, *tenure->snapshots_, tenure->halted_);
  }
  return tenure;
}

void Tenure::Promote() {
  follower_.Refuse(absl::FailedPreconditionError("the standby has taken over"));
  follower_.AwaitStale();
  shard_->Promote();
}

void Tenure::Start(uint64_t term, std::function<void()> on_serving) {
  const MutexLock lock(life_);
  if (!threads_.empty() || halted_.notified()) return;
  if (index() == kLeader) roster_.set_term(term);
  threads_.emplace_back([this, on_serving = std::move(on_serving)] { StayJoined(on_serving); });
  threads_.emplace_back([this] { referee_->Watch(halted_); });
  if (index() != kLeader) return;
  for (const auto chore :
       {&Chores::SavePeriodically, &Chores::BackUpWhenDue, &Chores::DropLapsedDrafts})
    threads_.emplace_back([this, chore] { (*chores_.*chore)(); });
}

void Tenure::Halt() {
  const MutexLock lock(life_);
  if (halted_.notified() || shard_ == nullptr) return;
  halted_.Notify();
  shard_->Interrupt();
  roster_.Close();
  threads_.clear();
}

absl::Status Tenure::WriteState(absl::Duration disk_timeout) {
  // The work that is under way ends first, and soon if it is stuck on the disk.
  Halt();
  shard_->Retire();
  runtime_.data.calls().SetTimeout(disk_timeout);
  return shard_->Shutdown();
}

absl::Status Tenure::AskToSettle() {
  const absl::Time deadline = Now() + kJoinTimeout;
  if (index() == kLeader) return Settle(deadline);
  Request request;
  request.mutable_join();
  if (pool_ != nullptr) *request.mutable_map() = *pool_->map();
  v1::PeerResponse response;
  return Within("the leader, " + roster_.Label(kLeader),
                roster_.Call(kLeader, std::move(request), deadline + absl::Seconds(1), response));
}

void Tenure::StayJoined(const std::function<void()>& on_serving) {
  constexpr absl::Duration kFirstPause = absl::Milliseconds(10);
  absl::Duration pause = kFirstPause;

  bool announced = false;
  while (true) {
    if (!announced && shard_->AwaitServing(absl::InfinitePast()).ok()) {
      on_serving();
      announced = true;
    }
    // Another shard's request can have settled this one too.
    if (!shard_->NeedsSettling()) runtime_.problems.Set(v1::Problem::CLUSTER, absl::OkStatus());
    // Until the announcement, it must not sleep on a shard that has just begun to serve.
    if (announced ? !shard_->AwaitNeedForLeader() : halted_.notified()) return;
    const absl::Status status = AskToSettle();
    if (status.ok()) {
      pause = kFirstPause;
      // The leader's map may not give this process a shard, not yet or no longer.
      if (shard_->NeedsSettling()) halted_.WaitFor(10 * kFirstPause);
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

absl::Status Tenure::Settle(absl::Time deadline) {
  // Every turn starts by settling the cluster, if it needs that.
  return coordinator_->Turn("settling the cluster", std::min(deadline, Now() + kJoinTimeout),
                            [] { return absl::OkStatus(); });
}

absl::Status Tenure::Stock(const Request::Fetch& fetch) {
  if (pool_ == nullptr) return absl::OkStatus();
  absl::Status own = fetcher_->Fetch(fetch);
  const std::shared_ptr<Journal> journal = shard_->journal();
  if (journal == nullptr || !journal->required()) return own;
  Request request;
  *request.mutable_fetch() = fetch;
  v1::PeerResponse response;
  // A full disk there must not stop saves here, nor cost the shard its standby.
  const absl::Status status = journal->Ask(request, response);
  if (!journal->closed()) runtime_.problems.Set(v1::Problem::STANDBY_SNAPSHOTS, status);
  return own;
}

absl::Status Tenure::CompareDigests(const Request& finish, v1::PeerResponse& response) {
  const std::shared_ptr<Journal> journal = shard_->journal();
  Request request;
  request.set_serial(finish.serial());
  request.mutable_finish();
  v1::PeerResponse theirs;
  // It has none if it was still being seeded at the cut.
  if (response.has_part() || journal == nullptr || !journal->required() ||
      !journal->Ask(request, theirs).ok())
    return absl::OkStatus();
  const auto sums = [](const v1::PeerResponse& found) {
    return std::tuple(found.digest_high(), found.digest_low(), found.digest_counts());
  };
  response.set_standby_agrees(sums(theirs) == sums(response));
  if (response.standby_agrees()) return absl::OkStatus();
  absl::Status differs = absl::InternalError("the standby's copy differs, and is made afresh");
  journal->Fail(differs);
  return differs;
}

absl::Status Tenure::HandleAsStandby(const Request& request, v1::PeerResponse& response) {
  if (request.standby() != id()) return absl::UnavailableError("it is not that standby");
  if (request.has_fetch()) return fetcher_->Fetch(request.fetch());
  if (request.has_finish()) return shard_->Handle(request, response);
  return follower_.Take(request.follow(), response);
}

absl::Status Tenure::HandlePeer(const Request& request, absl::Time deadline,
                                v1::PeerResponse& response) {
  if (request.has_read_part()) {
    const Request::ReadPart& read = request.read_part();
    ASSIGN_OR_RETURN(
        const absl::Cord chunk,
        shard_->archive().ReadChunk(read.manifest(), read.part(), read.offset(), read.bytes()));
    response.set_chunk(chunk);
    return absl::OkStatus();
  }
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
  if (request.has_join()) return Settle(deadline);
  return referee_->Review(request.review().job(), request.review().overdue(), deadline,
                          /*in_any_case=*/request.review().overdue().empty());
}

}  // namespace paramd
