#ifndef PARAMD_SERVER_LEADER_SNAPSHOTS_H_
#define PARAMD_SERVER_LEADER_SNAPSHOTS_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/leader/backups.h"
#include "server/leader/coordinator.h"
#include "server/runtime/options.h"
#include "server/runtime/turns.h"

namespace paramd {

// The leader's calls on a job's snapshots, and what Saves and Restores share. All long work on
// snapshots runs one at a time. It takes the coordinator's turns only for its short steps, so
// tensors can be created meanwhile. Thread-safe.
class Snapshots {
 public:
  using Finished = std::vector<v1::FinishReply>;

  Snapshots(const NodeOptions& options, Coordinator& coordinator, Backups& backups)
      : options_(options), coordinator_(coordinator), backups_(backups) {}

  absl::StatusOr<v1::Manifest> Verify(const std::string& job, const std::string& name,
                                      absl::Time deadline);
  absl::StatusOr<v1::Manifest> Remove(const std::string& job, const std::string& name, uint64_t id,
                                      absl::Time deadline);
  absl::StatusOr<v1::DigestResponse> Digest(const std::string& job, absl::Time deadline);

  // Runs `work` while no other such work runs. Take it before any turn of the coordinator's.
  absl::Status Exclude(std::string_view activity, absl::Time deadline,
                       absl::FunctionRef<absl::Status()> work);

  // These are for that work.

  // Waits for the parts or the digests that a cut has started.
  absl::StatusOr<Finished> Finish(uint64_t cut);
  // Has shards and standbys get the parts that they lack, of these snapshots too. One that fails
  // reports it, and holds up nothing.
  void Fetch(const std::vector<v1::Manifest>& manifests = {});
  // Has the shards delete the files that no snapshot owns.
  void Sweep();

  // These also need a turn for the ledger.

  absl::StatusOr<v1::Manifest> Find(const std::string& job, const std::string& name) const;
  bool HasTensors(const std::string& job) const;
  absl::Status CheckNoRejoinSince(uint64_t rejoins) const;

 private:
  const NodeOptions& options_;
  Coordinator& coordinator_;
  Backups& backups_;
  Turns turns_;
};

// The deadline for a turn that follows long work, when the caller's own may be far off or past.
inline absl::Time Soon() { return Now() + absl::Seconds(30); }

// The DATA_LOSS for a tensor that cannot be saved or hashed.
absl::Status LostShare(const std::string& name);

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_SNAPSHOTS_H_
