#include "server/shard/shard_slots.h"

#include "server/membership/placements.h"

namespace paramd {

ShardSlots::ShardSlots(uint32_t shard, const v1::Placement& placement, OwnedSlots& owned,
                       Jobs& jobs, CatalogReconciler& reconciler, const StandbyLink& standby)
    : shard_(shard), owned_(owned), jobs_(jobs), reconciler_(reconciler), standby_(standby) {
  Start(placement);
}

Saver::Extent ShardSlots::Extent(const SlotSet& slots, uint64_t ledger_version) const {
  return {ledger_version, placement_.shards(), slots,
          /*filtered=*/!collector_.done() || slots != owned_.held()};
}

void ShardSlots::Start(const v1::Placement& placement) {
  placement_ = placement;
  complete_ = false;
  const SlotSet served = SlotsOf(placement, shard_);
  owned_.Set(served, served, placement.epoch());
}

void ShardSlots::LogHolding(const SlotSet& held, bool complete) const {
  standby_.Log([&](v1::Event& event) {
    const std::vector<uint32_t> runs = RunsOf(held);
    event.mutable_holding()->mutable_slot_runs()->Assign(runs.begin(), runs.end());
    event.mutable_holding()->set_complete(complete);
  });
}

absl::Status ShardSlots::Hold(const SlotSet& slots, bool complete) {
  // Rows that are left from when it last had these slots must not mix with those that come.
  collector_.Await(/*hurry=*/true);
  const SlotSet held = slots | owned_.served();
  RETURN_IF_ERROR(reconciler_.CheckRoom(held & ~owned_.held()));
  LogHolding(held, complete);
  owned_.Set(owned_.served(), held, owned_.epoch());
  complete_ = complete;
  return reconciler_.Widen();
}

absl::Status ShardSlots::Place(const v1::Placement& placement) {
  const SlotSet served = SlotsOf(placement, shard_);
  const SlotSet held = owned_.held();
  const SlotSet whole = complete_ ? held : owned_.served();
  if (served.none() || (served & ~whole).any())
    return absl::FailedPreconditionError("the shard lacks slots that the map gives it");
  const bool changed = served != held || served != owned_.served();
  Start(placement);
  if (!changed) return absl::OkStatus();
  for (const JobPtr& job : jobs_.All()) job->KeepOwnedSlots();
  if (served != held) collector_.Start(jobs_.All());
  return absl::OkStatus();
}

std::shared_ptr<SlotMigration> ShardSlots::migration() const {
  const ReaderMutexLock lock(mu_);
  return migration_;
}

void ShardSlots::SetMigration(std::shared_ptr<SlotMigration> migration) {
  mu_.lock();
  migration_.swap(migration);
  mu_.unlock();
  if (migration != nullptr) migration->Close();
}

}  // namespace paramd
