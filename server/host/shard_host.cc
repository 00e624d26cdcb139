#include "server/host/shard_host.h"

#include "proto/base/backoff.h"
#include "server/host/peer_answers.h"
#include "server/shard/team_monitor.h"

namespace paramd {

ShardHost::ShardHost(NodeOptions options, Runtime& runtime, Network& network, Pool* pool)
    : options_(std::move(options)),
      runtime_(runtime),
      pool_(pool),
      peers_(options_, network, MapSource(options_, pool)),
      receiver_([this](const v1::Event& event) { return shard_->Replay(event); }, /*stages=*/true,
                [this] { return shard_->core().progress.done() + runtime_.memory.used(); }) {}

absl::StatusOr<std::shared_ptr<ShardHost>> ShardHost::Open(NodeOptions options, Runtime& runtime,
                                                           Network& network, Pool* pool,
                                                           bool standby) {
  std::shared_ptr<ShardHost> host(new ShardHost(std::move(options), runtime, network, pool));
  ASSIGN_OR_RETURN(host->shard_, Shard::Open(host->options_, runtime, host->peers_, pool, standby));
  return host;
}

std::shared_ptr<Leader> ShardHost::leader() const {
  const ReaderMutexLock lock(mu_);
  return leader_;
}

void ShardHost::Promote() {
  // From here on the old primary can acknowledge nothing. Once its read lease has run out, it
  // answers no pull either, and only then may this one change a weight.
  receiver_.Refuse(absl::FailedPreconditionError("the standby has taken over"));
  receiver_.AwaitStale();
  shard_->Promote();
}

void ShardHost::Start(uint64_t term, std::function<void()> on_serving) {
  const MutexLock starting(start_or_halt_);
  if (!threads_.empty() || halted_.notified()) return;
  if (index() == kLeader) {
    peers_.Lead(term, *this);
    auto leader = std::make_shared<Leader>(options_, *shard_, peers_, pool_, halted_);
    const MutexLock lock(mu_);
    leader_ = std::move(leader);
  }
  threads_.emplace_back([this, on_serving = std::move(on_serving)] { StayJoined(on_serving); });
  threads_.emplace_back([this] { TeamMonitor(shard_->core()).Watch(halted_); });
}

void ShardHost::Halt() {
  const MutexLock halting(start_or_halt_);
  if (halted_.notified() || shard_ == nullptr) return;
  halted_.Notify();
  shard_->Interrupt();
  peers_.Close();
  threads_.clear();
  mu_.lock();
  const std::shared_ptr<Leader> leader = std::move(leader_);
  mu_.unlock();
  if (leader != nullptr) leader->Join();
}

absl::Status ShardHost::WriteState(absl::Duration disk_timeout) {
  // The work that is under way ends first, and soon if it is stuck on the disk.
  Halt();
  shard_->Retire();
  runtime_.data.calls().SetTimeout(disk_timeout);
  return shard_->Shutdown();
}

absl::Status ShardHost::AskToRejoin() {
  v1::PeerRequest envelope;
  if (pool_ != nullptr) *envelope.mutable_map() = *pool_->map();
  const absl::Status status =
      peers_
          .Call(kLeader, v1::PeerRequest::Join(), Now() + kJoinTimeout + absl::Seconds(1),
                std::move(envelope))
          .status();
  return index() == kLeader ? status : Within("the leader, " + peers_.Label(kLeader), status);
}

void ShardHost::StayJoined(const std::function<void()>& on_serving) {
  ShardLife& life = shard_->life();
  Problems& problems = runtime_.problems;
  Backoff backoff(absl::Milliseconds(20), absl::Milliseconds(250));
  for (bool announced = false; !halted_.notified();) {
    // Another shard's request can have had this one rejoin too.
    if (life.is_serving() && !std::exchange(announced, true)) on_serving();
    if (announced && !life.NeedsLeader()) problems.Set(v1::Problem::CLUSTER, absl::OkStatus());
    // It must not sleep while it has yet to announce itself, or to end the problem.
    if (announced && problems.Get(v1::Problem::CLUSTER).ok()) life.AwaitNeedForLeader();

    const absl::Status status = AskToRejoin();
    if (halted_.notified()) return;
    if (status.ok()) {
      backoff.Reset();
      // The cut that it waits for is a long one. Or else the leader's map does not give this
      // process a shard, not yet or no longer.
      if (life.NeedsLeader())
        halted_.WaitFor(life.is_serving() ? absl::Seconds(1) : absl::Milliseconds(100));
      continue;
    }
    life.SetObstacle(status);
    // Peers that are started together are a little apart, which is no news.
    if (!absl::IsUnavailable(status) || backoff.at_limit())
      problems.Set(v1::Problem::CLUSTER, status);
    backoff.Pause(halted_);
  }
}

absl::Status ShardHost::Handle(const v1::PeerRequest& envelope, absl::Time deadline,
                               google::protobuf::MessageLite& reply) {
  return AnswerPeer(*this, envelope, deadline, reply);
}

}  // namespace paramd
