#ifndef PARAMD_SERVER_SHARD_SHARD_SLOTS_H_
#define PARAMD_SERVER_SHARD_SHARD_SLOTS_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "proto/base/mutex.h"
#include "proto/placement.h"
#include "server/checkpoint/saver.h"
#include "server/job/jobs.h"
#include "server/shard/catalog_reconciler.h"
#include "server/shard/slot_collector.h"
#include "server/shard/slot_migration.h"
#include "server/shard/standby_link.h"
#include "server/store/owned_slots.h"

namespace paramd {

// Changes which slots a shard serves and holds, and has its tensors follow. The changes need a turn
// for everything.
class ShardSlots {
 public:
  ShardSlots(uint32_t shard, const v1::Placement& placement, OwnedSlots& owned, Jobs& jobs,
             CatalogReconciler& reconciler, const StandbyLink& standby);

  const v1::Placement& placement() const { return placement_; }
  // A resize has handed over, so all that it holds is whole, and it waits for a placement.
  bool complete() const { return complete_; }
  // What a capture of these slots is of.
  Saver::Extent Extent(const SlotSet& slots, uint64_t ledger_version) const;

  // For a shard that has no tensors yet.
  void Start(const v1::Placement& placement);
  // Holds these slots beside those that it serves.
  absl::Status Hold(const SlotSet& slots, bool complete);
  // Tells the standby what it holds.
  void LogHolding() const { LogHolding(owned_.held(), complete_); }
  // Serves its slots of the placement, and frees the others in the background.
  absl::Status Place(const v1::Placement& placement);

  // Of the resize that it is part of, or null. Thread-safe.
  std::shared_ptr<SlotMigration> migration() const;
  // Closes the one before, if there is one.
  void SetMigration(std::shared_ptr<SlotMigration> migration);

  SlotCollector& collector() { return collector_; }

 private:
  void LogHolding(const SlotSet& held, bool complete) const;

  const uint32_t shard_;
  OwnedSlots& owned_;
  Jobs& jobs_;
  CatalogReconciler& reconciler_;
  const StandbyLink& standby_;

  v1::Placement placement_;
  bool complete_ = false;
  SlotCollector collector_;
  mutable Mutex mu_;
  std::shared_ptr<SlotMigration> migration_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_SHARD_SLOTS_H_
