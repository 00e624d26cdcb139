#ifndef PARAMD_SERVER_LEADER_RESTORES_H_
#define PARAMD_SERVER_LEADER_RESTORES_H_

#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/leader/coordinator.h"
#include "server/leader/restore_plan.h"
#include "server/leader/snapshots.h"

namespace paramd {

// The leader's side of restoring: every shard checks its parts, and then one cut changes the
// ledger, which the shards match by loading them. Thread-safe.
class Restores {
 public:
  Restores(Coordinator& coordinator, Snapshots& snapshots)
      : coordinator_(coordinator), snapshots_(snapshots) {}

  absl::Status Restore(const std::string& job, const v1::RestoreRequest& request,
                       absl::Time deadline);

 private:
  // Has the shards check the parts, and fills in what those hold. It needs no turn.
  absl::Status Stage(const v1::RestoreRequest& request, RestorePlan& plan);
  absl::Status Switch(const RestorePlan& plan);

  Coordinator& coordinator_;
  Snapshots& snapshots_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_RESTORES_H_
