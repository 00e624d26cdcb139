#ifndef PARAMD_SERVER_LEADER_SAVES_H_
#define PARAMD_SERVER_LEADER_SAVES_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "server/leader/backups.h"
#include "server/leader/coordinator.h"
#include "server/leader/snapshots.h"
#include "server/runtime/options.h"

namespace paramd {

// The leader's side of saving: a cut, the parts that the shards write after it, and the change of
// the ledger that makes them a snapshot. Thread-safe.
class Saves {
 public:
  Saves(const NodeOptions& options, Coordinator& coordinator, Snapshots& snapshots,
        Backups& backups)
      : options_(options), coordinator_(coordinator), snapshots_(snapshots), backups_(backups) {}

  absl::StatusOr<v1::Manifest> Save(const std::string& job, const v1::SnapshotRequest& request,
                                    absl::Time deadline);
  // Saves each job that has changed since its newest snapshot.
  absl::Status SaveChangedJobs();

 private:
  // A save between its cut and its commit.
  struct Pending;

  // These run within a turn for the ledger.
  absl::Status CheckRoomForSnapshot(const std::string& job) const;
  absl::Status CutForSave(Pending& pending);
  absl::Status AddToLedger(absl::Span<const Pending> saves);
  absl::StatusOr<std::vector<std::string>> ChangedJobs();

  // These run within Snapshots::Exclude.
  absl::Status SaveAs(v1::Manifest& manifest, absl::Time deadline);
  absl::Status AwaitParts(Pending& pending);
  // Makes them snapshots, with one change of the ledger.
  absl::Status Commit(absl::Span<const Pending> saves);

  const NodeOptions& options_;
  Coordinator& coordinator_;
  Snapshots& snapshots_;
  Backups& backups_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_SAVES_H_
