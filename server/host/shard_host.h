#ifndef PARAMD_SERVER_HOST_SHARD_HOST_H_
#define PARAMD_SERVER_HOST_SHARD_HOST_H_

#include <functional>
#include <memory>

#include "server/leader/backups.h"
#include "server/leader/catalog_service.h"
#include "server/leader/chores.h"
#include "server/leader/coordinator.h"
#include "server/leader/resizer.h"
#include "server/leader/snapshots.h"
#include "server/leader/team_monitor.h"
#include "server/log/log_receiver.h"
#include "server/peers/peer_clients.h"
#include "server/shard/part_fetcher.h"
#include "server/shard/shard.h"

namespace paramd {

// A process's time with one copy of one shard, as its standby, its primary, or the one and then the
// other. With --peers there is one for the life of the process. Thread-safe.
class ShardHost {
 public:
  // `pool` is null with --peers.
  static absl::StatusOr<std::shared_ptr<ShardHost>> Open(NodeOptions options, Runtime& runtime,
                                                         Network& network, Pool* pool,
                                                         bool standby);
  ~ShardHost() { Halt(); }

  uint64_t id() const { return options_.tenure; }
  uint32_t index() const { return options_.shard; }
  PeerClients& peers() { return peers_; }
  Shard& shard() { return *shard_; }
  LogReceiver& receiver() { return receiver_; }
  // These are for the leader. Without a pool there is no resizer.
  CatalogService& catalog_service() { return *catalog_service_; }
  Snapshots& snapshots() { return *snapshots_; }
  TeamMonitor& team_monitor() { return *team_monitor_; }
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
  ShardHost(NodeOptions options, Runtime& runtime, Network& network, Pool* pool);

  absl::Status HandleAsStandby(const v1::PeerRequest& request, v1::PeerResponse& response);
  // Sees to it that the shard and its standby have their parts of all snapshots, and of these.
  absl::Status Stock(const v1::PeerRequest::Fetch& fetch);
  absl::Status CompareDigests(const v1::PeerRequest& finish, v1::PeerResponse& response);
  absl::Status Rejoin(absl::Time deadline);
  absl::Status AskToRejoin();
  void StayJoined(const std::function<void()>& on_serving);

  const NodeOptions options_;
  Runtime& runtime_;
  Pool* const pool_;
  Notification halted_;
  PeerClients peers_;
  std::unique_ptr<Shard> shard_;
  LogReceiver receiver_;
  std::unique_ptr<PartFetcher> part_fetcher_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<CatalogService> catalog_service_;
  std::unique_ptr<Backups> backups_;
  std::unique_ptr<Snapshots> snapshots_;
  std::unique_ptr<TeamMonitor> team_monitor_;
  std::unique_ptr<Resizer> resizer_;

  std::unique_ptr<Chores> chores_;

  Mutex life_;
  std::vector<Task> threads_ ABSL_GUARDED_BY(life_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_HOST_SHARD_HOST_H_
