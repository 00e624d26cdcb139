#include "server/shard/replayer.h"

#include "server/membership/placements.h"
#include "server/shard/adoption.h"

namespace paramd {

absl::Status Replayer::TakeSeed(const v1::Event::Seed& seed) {
  if (!shard_.life.is_empty()) return absl::UnavailableError("the shard has its state already");
  if (!IsUsable(seed.placement())) return absl::InvalidArgumentError("there is no placement");
  // What this process had before is out of date, and must not be taken for its state.
  const Archive& archive = shard_.archive;
  RETURN_IF_ERROR(archive.fs().Remove(archive.ShutdownFile()));
  RETURN_IF_ERROR(archive.fs().Remove(archive.UsedShutdownFile()));
  RETURN_IF_ERROR(shard_.ledger.file().Replace(seed.ledger()));

  shard_.ledger.Update(seed.ledger(), /*addition=*/false);
  shard_.slots.Start(seed.placement());
  shard_.jobs.SetLosses(seed.ledger().losses());
  shard_.life.Enter(shard_.life.is_standby() ? ShardLife::Phase::kStandby
                                             : ShardLife::Phase::kFilling);
  return absl::OkStatus();
}

absl::Status Replayer::ReplayAdopt(const v1::PeerRequest::Adopt& adopt) {
  // A draft may not have fitted on the primary either. If it has, a write to it follows.
  const absl::Status status = Adopt(shard_, adopt).status();
  if (adopt.has_ledger()) RETURN_IF_ERROR(status);
  missed_drafts_.clear();
  for (const v1::CatalogEntry& draft : adopt.drafts()) {
    if (!shard_.reconciler.HasDraft(draft)) missed_drafts_.insert(draft.generation());
  }
  if (shard_.reconciler.crashed().empty()) return absl::OkStatus();
  return absl::DataLossError("the standby could not make or load a tensor that its primary has");
}

absl::Status Replayer::Replay(const v1::Event& event) {
  if (event.has_seed()) return TakeSeed(event.seed());
  if (!shard_.life.is_ahead_of_disk())
    return absl::FailedPreconditionError("the shard has not been seeded");
  switch (event.event_case()) {
    case v1::Event::kHolding:
      return shard_.slots.Hold(SlotsOfRuns(event.holding().slot_runs()),
                               event.holding().complete());
    case v1::Event::kAdopt:
      return ReplayAdopt(event.adopt());
    case v1::Event::kCounts:
      AdoptCounts(shard_, event.counts(), /*crashed=*/false);
      return absl::OkStatus();
    case v1::Event::kDigest: {
      v1::PeerRequest::Act act;
      act.set_digest(true);
      shard_.saver.Start(event.digest().serial(), act, {shard_.jobs.Find(event.digest().job())},
                         shard_.Extent(shard_.owned_slots.served()));
      return absl::OkStatus();
    }
    case v1::Event::kState:
      RETURN_IF_ERROR(CheckPlainName("job", event.job()));
      RETURN_IF_ERROR(shard_.reconciler.AddEmpty(event.job(), event.state(), shard_.ledger.Copy()));
      break;
    default:
      if (missed_drafts_.contains(event.write().generation()))
        return absl::ResourceExhaustedError("the standby has no room for a new tensor");
  }
  return shard_.jobs.Find(event.job())->replication().Replay(event, /*may_overdraw=*/true);
}

}  // namespace paramd
