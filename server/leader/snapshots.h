#ifndef PARAMD_SERVER_LEADER_SNAPSHOTS_H_
#define PARAMD_SERVER_LEADER_SNAPSHOTS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/admin.pb.h"
#include "server/leader/backups.h"
#include "server/leader/coordinator.h"
#include "server/leader/named_lock.h"
#include "server/leader/restore_plan.h"

namespace paramd {

// The leader's side of saving, restoring and hashing a job's state, as the protocol describes them.
// They run one at a time, and take turns of the coordinator only for their short steps, so tensors
// can be created meanwhile. Thread-safe.
class Snapshots {
 public:
  Snapshots(const NodeOptions& options, Coordinator& coordinator, Backups& backups)
      : options_(options), coordinator_(coordinator), backups_(backups) {}

  absl::StatusOr<v1::Manifest> Save(const std::string& job, const v1::SnapshotRequest& request,
                                    absl::Time deadline);
  // Saves each job that has changed since its newest snapshot.
  absl::Status SaveChangedJobs();

  absl::StatusOr<v1::Manifest> Verify(const std::string& job, const std::string& name,
                                      absl::Time deadline);
  absl::StatusOr<v1::Manifest> Remove(const std::string& job, const std::string& name, uint64_t id,
                                      absl::Time deadline);
  absl::Status Restore(const std::string& job, const v1::RestoreRequest& request,
                       absl::Time deadline);
  absl::StatusOr<v1::DigestResponse> Digest(const std::string& job, absl::Time deadline);

  // Runs `work` while none of these runs.
  absl::Status Exclude(std::string_view activity, absl::Time deadline,
                       absl::FunctionRef<absl::Status()> work) {
    return lock_.Run(activity, deadline, work);
  }

 private:
  // A save between its cut and its commit.
  struct Pending;

  // Within a turn.
  absl::StatusOr<v1::Manifest> Find(const std::string& job, const std::string& name) const;
  bool HasTensors(const std::string& job) const;
  absl::Status CheckNoRejoinSince(uint64_t rejoins) const;
  absl::Status CheckRoomForSnapshot(const std::string& job) const;
  absl::Status CutForSave(Pending& pending);
  absl::Status AddToLedger(absl::Span<const Pending> saves);
  absl::StatusOr<std::vector<std::string>> ChangedJobs();
  absl::Status Switch(const RestorePlan& plan);

  // Within the lock.
  absl::Status SaveAs(v1::Manifest& manifest, absl::Time deadline);
  // Waits for the parts that the cut has started.
  absl::Status AwaitParts(Pending& pending);
  // Makes them snapshots, with one change of the ledger.
  absl::Status Commit(absl::Span<const Pending> saves);
  absl::Status Stage(const v1::RestoreRequest& request, RestorePlan& plan);
  absl::StatusOr<Answers> Finish(uint64_t cut);
  // Has shards and standbys get the parts that they lack, of these snapshots too. One that fails
  // reports it, and holds up nothing.
  void Fetch(const std::vector<v1::Manifest>& manifests = {});
  void Sweep();

  const NodeOptions& options_;
  Coordinator& coordinator_;
  Backups& backups_;
  NamedLock lock_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_SNAPSHOTS_H_
