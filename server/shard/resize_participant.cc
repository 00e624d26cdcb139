#include "server/shard/resize_participant.h"

#include "server/membership/placements.h"

namespace paramd {

absl::Status ResizeParticipant::Brief(const Move& move) {
  for (const v1::Event& event : move.events()) RETURN_IF_ERROR(replayer_.Replay(event));
  return absl::OkStatus();
}

absl::Status ResizeParticipant::Expect(const Move& move) {
  const std::shared_ptr<SlotMigration> present = shard_.slots.migration();
  if (present != nullptr && present->id() == move.id()) return absl::OkStatus();
  // Only a new shard gets events. One that has slots already must be in step with the leader.
  RETURN_IF_ERROR(Brief(move));
  if (present != nullptr || (move.events().empty() && shard_.life.NeedsLeader()))
    return MustRejoin();
  if (!IsUsable(move.target())) return absl::InvalidArgumentError("there is no target");
  for (const JobPtr& job : shard_.jobs.All()) {
    for (const Entry& entry : job->Entries()) {
      if (!entry.draft && entry.tensor->lost()) return entry.tensor->spec().LostError();
    }
  }
  const uint32_t index = shard_.options.shard;
  shard_.slots.SetMigration(
      std::make_shared<SlotMigration>(move, shard_.slots.placement(), index,
                                      [this](const v1::Event& event) { return TakeEvent(event); }));
  return shard_.slots.Hold(SlotsOf(move.target(), index), /*complete=*/false);
}

absl::Status ResizeParticipant::Step(const Move& move) {
  if (!shard_.options.pooled()) return absl::FailedPreconditionError("the shard is in no pool");
  if (move.step() == Move::EXPECT) return Expect(move);
  if (move.step() == Move::TIDY) {
    shard_.slots.collector().Await(/*hurry=*/false);
    return absl::OkStatus();
  }
  const std::shared_ptr<SlotMigration> migration = shard_.slots.migration();
  if (migration == nullptr || migration->id() != move.id())
    return absl::UnavailableError("the resize was interrupted");
  if (move.step() == Move::AWAIT) return migration->Await();
  // A briefing that came a second time would drop the open rounds that have arrived since.
  if (!migration->Advance(move.step()))
    return absl::UnavailableError("the shard has taken that step of the resize");

  switch (move.step()) {
    case Move::SEND:
      migration->Start(shard_.jobs, shard_.peers, shard_.progress);
      return absl::OkStatus();
    case Move::CLOSE:
      for (const JobPtr& job : shard_.jobs.All()) job->cuts().CutShort(move.unfinished());
      return absl::OkStatus();
    case Move::BRIEF:
      return Brief(move);
    case Move::HAND_OVER:
      // The others may not have finished, but then the map never gives this shard their slots.
      RETURN_IF_ERROR(shard_.slots.Hold(shard_.owned_slots.held(), /*complete=*/true));
      return migration->HandOver(shard_.jobs.All());
    default:
      return absl::InvalidArgumentError("the step is of no known kind");
  }
}

absl::Status ResizeParticipant::TakeEvent(const v1::Event& event) const {
  if (event.has_confirm()) return shard_.standby.Confirm(Now() + absl::Seconds(5));
  if (!event.has_page() && !event.has_write() && !event.has_expire())
    return absl::InvalidArgumentError("only data moves with slots");
  // The page goes on to the standby, and must not keep this shard's own pushes waiting there.
  if (const std::shared_ptr<LogShipper> standby = shard_.standby.shipper();
      standby != nullptr && event.has_page())
    standby->AwaitLull();
  return shard_.jobs.Find(event.job())->replication().Replay(event, /*may_overdraw=*/false);
}

absl::Status ResizeParticipant::TakeSlots(uint32_t sender, const v1::PeerRequest::LogBatch& batch,
                                          v1::LogBatchReply& reply) const {
  const std::shared_ptr<SlotMigration> migration = shard_.slots.migration();
  if (migration == nullptr || migration->id() != batch.stream() || shard_.life.stopping())
    return absl::UnavailableError("the resize is over");
  return migration->Take(sender, batch, reply);
}

}  // namespace paramd
