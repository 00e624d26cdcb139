#ifndef PARAMD_SERVER_CLUSTER_TENURE_H_
#define PARAMD_SERVER_CLUSTER_TENURE_H_

#include <functional>
#include <memory>

#include "server/cluster/backups.h"
#include "server/cluster/chores.h"
#include "server/cluster/coordinator.h"
#include "server/cluster/fetcher.h"
#include "server/cluster/follower.h"
#include "server/cluster/referee.h"
#include "server/cluster/registrar.h"
#include "server/cluster/resizer.h"
#include "server/cluster/roster.h"
#include "server/cluster/shard.h"
#include "server/cluster/snapshots.h"

namespace paramd {

// A process's time with one copy of one shard, as its standby, its primary, or the one and then the
// other. With --peers there is one for the life of the process. Thread-safe.
class Tenure {
 public:
  // `pool` is null with --peers.
  static absl::StatusOr<std::shared_ptr<Tenure>> Open(NodeOptions options, Runtime& runtime,
                                                      Network& network, Pool* pool, bool standby);
  ~Tenure() { Halt(); }

  uint64_t id() const { return options_.tenure; }
  uint32_t index() const { return options_.shard; }
  Roster& roster() { return roster_; }
  Shard& shard() { return *shard_; }
  Follower& follower() { return follower_; }
  // These are for the leader. Without a pool there is no resizer.
  Registrar& registrar() { return *registrar_; }
  Snapshots& snapshots() { return *snapshots_; }
  Referee& referee() { return *referee_; }
  Resizer* resizer() { return resizer_.get(); }

  // Ends its time as a standby.
  void Promote();
  // Has the primary join the cluster in the background, and call `on_serving` once it has. Only the
  // first call counts.
  void Start(uint64_t term, std::function<void()> on_serving);
  // Refuses further work, and returns once its own has ended.
  void Halt();
  // Halts, and writes the state that the next start resumes from.
  absl::Status WriteState(absl::Duration disk_timeout);

  absl::Status HandlePeer(const v1::PeerRequest& request, absl::Time deadline,
                          v1::PeerResponse& response);

  // How many automatic snapshots have failed.
  uint64_t snapshot_failures() const { return chores_->snapshot_failures(); }

 private:
  Tenure(NodeOptions options, Runtime& runtime, Network& network, Pool* pool);

  absl::Status HandleAsStandby(const v1::PeerRequest& request, v1::PeerResponse& response);
  // Sees to it that the shard and its standby have their parts of all snapshots, and of these.
  absl::Status Stock(const v1::PeerRequest::Fetch& fetch);
  absl::Status CompareDigests(const v1::PeerRequest& finish, v1::PeerResponse& response);
  absl::Status Settle(absl::Time deadline);
  absl::Status AskToSettle();
  void StayJoined(const std::function<void()>& on_serving);

  const NodeOptions options_;
  Runtime& runtime_;
  Pool* const pool_;
  Notification halted_;
  Roster roster_;
  std::unique_ptr<Shard> shard_;
  Follower follower_;
  std::unique_ptr<Fetcher> fetcher_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<Registrar> registrar_;
  std::unique_ptr<Backups> backups_;
  std::unique_ptr<Snapshots> snapshots_;
  std::unique_ptr<Referee> referee_;
  std::unique_ptr<Resizer> resizer_;

  std::unique_ptr<Chores> chores_;

  Mutex life_;
  std::vector<Task> threads_ ABSL_GUARDED_BY(life_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CLUSTER_TENURE_H_
