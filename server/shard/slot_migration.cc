#include "server/shard/slot_migration.h"

#include "proto/status_macros.h"
#include "server/shard/page_copy.h"

namespace paramd {

SlotMigration::SlotMigration(const v1::PeerRequest::Move& move, const v1::Placement& present,
                             uint32_t shard, const LogReceiver::Replay& replay)
    : id_(move.id()) {
  for (int slot = 0; slot < std::min(present.slots_size(), move.target().slots_size()); ++slot) {
    const uint32_t from = present.slots(slot);
    const uint32_t to = move.target().slots(slot);
    if (from == shard && to != shard) outflows_[to].slots.set(slot);
    if (from != shard && to == shard) inflows_.try_emplace(from, replay, /*stages=*/false);
  }
}

void SlotMigration::Start(Jobs& jobs, const PeerClients& peers, Progress& progress) {
  const MapPtr map = peers.map();
  for (auto& [shard, outflow] : outflows_) {
    v1::PeerRequest envelope = peers.Envelope(shard);
    envelope.mutable_log_batch()->set_stream(id_);
    const int seat = static_cast<int>(shard);
    outflow.label = peers.Label(shard);
    mu_.lock();
    outflow.shipper = std::make_shared<LogShipper>(
        peers, seat < map->seats_size() ? map->seats(seat).primary().address() : "",
        std::move(envelope), outflow.slots);
    mu_.unlock();
    jobs.Attach(outflow.shipper);
  }
  copy_ = Future([this, all = jobs.All(), &progress] {
    for (const auto& [shard, outflow] : outflows_) SendPages(all, *outflow.shipper, progress);
  });
}

absl::Status SlotMigration::Flush(absl::Time deadline) {
  for (const auto& [shard, outflow] : outflows_) {
    const absl::Status status =
        Within("copying to " + outflow.label, outflow.shipper->Flush(deadline));
    // That ends this copy, but the trouble may pass, and another resize can succeed.
    RETURN_IF_ERROR(absl::IsAborted(status) ? absl::UnavailableError(status.message()) : status);
  }
  return absl::OkStatus();
}

absl::Status SlotMigration::Await() {
  if (!copy_.valid()) return absl::FailedPreconditionError("the copy has not been started");
  copy_.Wait();
  return Flush(absl::InfiniteFuture());
}

absl::Status SlotMigration::HandOver(absl::Span<const JobPtr> jobs) {
  RETURN_IF_ERROR(Await());
  for (const auto& [shard, outflow] : outflows_) {
    for (const JobPtr& job : jobs) job->replication().SendOpenRounds(*outflow.shipper);
    v1::Event confirm;
    confirm.set_confirm(true);
    outflow.shipper->Append(std::move(confirm));
  }
  return Flush(absl::InfiniteFuture());
}

absl::Status SlotMigration::Take(uint32_t sender, const v1::PeerRequest::LogBatch& batch,
                                 v1::LogBatchReply& response) {
  const auto inflow = inflows_.find(sender);
  if (inflow == inflows_.end()) return absl::AbortedError("no slot of that shard's comes here");
  return inflow->second.Take(batch, response);
}

void SlotMigration::Interrupt() {
  const MutexLock lock(mu_);
  for (const auto& [shard, outflow] : outflows_) {
    if (outflow.shipper != nullptr) outflow.shipper->Release();
  }
}

void SlotMigration::Close() {
  Interrupt();
  for (auto& [shard, inflow] : inflows_)
    inflow.Refuse(absl::UnavailableError("the resize is over"));
  copy_.Wait();
}

}  // namespace paramd
