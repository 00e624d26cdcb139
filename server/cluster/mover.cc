#include "server/cluster/mover.h"

#include "proto/status_macros.h"

namespace paramd {

Mover::Mover(const v1::PeerRequest::Move& move, const v1::Placement& present, uint32_t shard,
             const Follower::Replay& replay)
    : id_(move.id()) {
  for (int slot = 0; slot < std::min(present.slots_size(), move.target().slots_size()); ++slot) {
    const uint32_t from = present.slots(slot);
    const uint32_t to = move.target().slots(slot);
    if (from == shard && to != shard) outflows_[to].slots.set(slot);
    if (from != shard && to == shard) inflows_.try_emplace(from, replay, /*stages=*/false);
  }
}

void Mover::Start(Jobs& jobs, const Roster& roster, Progress& progress) {
  if (copy_.valid()) return;
  const MapPtr map = roster.map();
  for (auto& [shard, outflow] : outflows_) {
    v1::PeerRequest envelope = roster.Envelope(shard);
    envelope.mutable_follow()->set_stream(id_);
    const int seat = static_cast<int>(shard);
    outflow.label = roster.Label(shard);
    mu_.lock();
    outflow.journal = std::make_shared<Journal>(
        roster, seat < map->seats_size() ? map->seats(seat).primary().address() : "",
        std::move(envelope), outflow.slots);
    mu_.unlock();
    jobs.Attach(outflow.journal);
  }
  copy_ = Future([this, all = jobs.All(), &progress] {
    for (const auto& [shard, outflow] : outflows_) outflow.journal->SendPages(all, progress);
  });
}

absl::Status Mover::Flush(absl::Time deadline) {
  for (const auto& [shard, outflow] : outflows_)
    RETURN_IF_ERROR(Within("copying to " + outflow.label, outflow.journal->Flush(deadline)));
  return absl::OkStatus();
}

absl::Status Mover::Await() {
  if (!copy_.valid()) return absl::FailedPreconditionError("the copy has not been started");
  copy_.Wait();
  return Flush(absl::InfiniteFuture());
}

absl::Status Mover::HandOver(absl::Span<Job* const> jobs) {
  RETURN_IF_ERROR(Await());
  for (const auto& [shard, outflow] : outflows_) {
    for (Job* job : jobs) job->SendOpenRounds(*outflow.journal);
    v1::Event confirm;
    confirm.set_confirm(true);
    outflow.journal->Append(std::move(confirm));
  }
  return Flush(absl::InfiniteFuture());
}

absl::Status Mover::Take(uint32_t sender, const v1::PeerRequest::Follow& follow,
                         v1::PeerResponse& response) {
  const auto inflow = inflows_.find(sender);
  if (inflow == inflows_.end()) return absl::AbortedError("no slot of that shard's comes here");
  return inflow->second.Take(follow, response);
}

void Mover::Interrupt() {
  const MutexLock lock(mu_);
  for (const auto& [shard, outflow] : outflows_) {
    if (outflow.journal != nullptr) outflow.journal->Release();
  }
}

void Mover::Close() {
  Interrupt();
  for (auto& [shard, inflow] : inflows_)
    inflow.Refuse(absl::UnavailableError("the resize is over"));
  copy_.Wait();
}

}  // namespace paramd
