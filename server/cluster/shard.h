// One shard: it serves trainers, and does what the leader asks.

#ifndef PARAMD_SERVER_CLUSTER_SHARD_H_
#define PARAMD_SERVER_CLUSTER_SHARD_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "proto/admin.pb.h"
#include "proto/peer.pb.h"
#include "server/cluster/doorbell.h"
#include "server/cluster/holdings.h"
#include "server/cluster/ledger_file.h"
#include "server/cluster/options.h"
#include "server/cluster/saver.h"
#include "server/snapshot/archive.h"
#include "server/snapshot/progress.h"
#include "server/snapshot/recovery.h"
#include "server/store/memory.h"
#include "server/training/jobs.h"

namespace paramd {

// Thread-safe.
//
//   JOINING --the leader's settling cut--> SERVING --Stop--> STOPPING
//
// A shard loads its state when the leader first sends the ledger, and serves only after a cut in
// which it has caught up with its peers.
class Shard {
 public:
  // Reads only the ledger. `options` must outlive the shard.
  static absl::StatusOr<std::unique_ptr<Shard>> Open(const NodeOptions& options, FileSystem& fs);

  // Waits until the shard serves. The error says what it is waiting for.
  absl::Status AwaitServing(absl::Time deadline) const;
  // Sets what that error says.
  void SetObstacle(absl::Status obstacle);

  // Returns once the shard is joining, or has waited too long for the end of a cut. False if it is
  // stopping.
  bool AwaitNeedForLeader() const;

  Job& job(std::string_view name) { return jobs_.Find(name); }
  std::vector<Job*> jobs() { return jobs_.All(); }
  // Rings when a team may need a verdict.
  Doorbell& doorbell() { return doorbell_; }
  MemoryBudget& budget() { return budget_; }
  const Archive& archive() const { return archive_; }
  LedgerFile& ledger_file() { return ledger_file_; }
  void ReadLedger(absl::FunctionRef<void(const v1::Ledger&)> read) const;
  v1::ShardStatus Status(const std::string& job);

  // Answers any request of the leader.
  absl::Status Handle(const v1::PeerRequest& request, v1::PeerResponse& response);

  // Refuses new work and ends long work early.
  void Interrupt();
  // Then waits for what is left, and writes the shard's state if it has served. Needs no peer.
  absl::Status Shutdown();

 private:
  using Request = v1::PeerRequest;

  Shard(const NodeOptions& options, FileSystem& fs);

  absl::Status Control(const Request& request, v1::PeerResponse& response);
  absl::Status Report(const Request::Report& report, v1::PeerResponse& response);
  absl::Status Adopt(const Request::Adopt& adopt, v1::PeerResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status AdoptLedger(const Request::Adopt& adopt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  void Hold(const Request::Hold& hold, v1::PeerResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Drain(const Request::Drain& drain, v1::PeerResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Act(const Request::Act& act, v1::PeerResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  void TakeCounts(const v1::TensorState& counts, bool crashed);
  absl::Status StartServing() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Verify(const Request::Verify& verify, v1::PeerResponse& response);
  v1::Ledger CopyLedger() const;
  uint64_t LedgerVersion() const;
  bool NeedsSettling() const;
  void SetPrepared(absl::Time since);

  const NodeOptions& options_;
  MemoryBudget budget_;
  Progress progress_;
  Doorbell doorbell_;
  Jobs jobs_;
  const Archive archive_;
  const Recovery recovery_;
  LedgerFile ledger_file_;
  Saver saver_;

  // Held through each step of the leader's, however long it takes.
  absl::Mutex control_ ABSL_ACQUIRED_BEFORE(mu_);
  Holdings holdings_ ABSL_GUARDED_BY(control_);
  // The jobs of the latest cut.
  std::vector<Job*> held_ ABSL_GUARDED_BY(control_);
  absl::Time held_since_ ABSL_GUARDED_BY(control_);
  bool has_served_ ABSL_GUARDED_BY(control_) = false;
  std::atomic<uint64_t> serial_ = 0;

  mutable absl::Mutex mu_;
  std::atomic<v1::ShardStatus::State> state_ = v1::ShardStatus::JOINING;  // Changed under mu_.
  absl::Status obstacle_ ABSL_GUARDED_BY(mu_) = absl::UnavailableError("it is loading its state");
  // Since when the shard has needed a word from the leader to go on.
  absl::Time prepared_since_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  v1::Ledger ledger_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CLUSTER_SHARD_H_
