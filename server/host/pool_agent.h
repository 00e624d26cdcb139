#ifndef PARAMD_SERVER_HOST_POOL_AGENT_H_
#define PARAMD_SERVER_HOST_POOL_AGENT_H_

#include <functional>
#include <memory>

#include "proto/net/network.h"
#include "server/host/shard_host.h"
#include "server/membership/pool.h"
#include "server/shard/data_directory.h"
#include "server/shard/standby_session.h"

namespace paramd {

// A process in a pool. It takes the seat that the map gives it, and makes the changes to the map
// that concern that seat: each process sees to its own. Thread-safe.
class PoolAgent {
 public:
  // `options` and `runtime` must outlive the agent.
  PoolAgent(const NodeOptions& options, Runtime& runtime, Network& network, MetadataStore& store,
            const DirectoryContents& contents);
  ~PoolAgent();

  Pool& pool() { return pool_; }
  // Null for a spare.
  std::shared_ptr<ShardHost> shard_host() const;

  // `on_health` is told whether the process could be done without, or serves.
  void Start(std::function<void(bool)> on_health);
  // Has it look at once whether there is anything to do.
  void Wake() { wakeup_.Wake(); }
  // Returns OK only if another process has all that this one holds, or if it is on this one's disk.
  // pool_agent_stop.cc has the steps.
  absl::Status Stop();

 private:
  // kRunning --Stop--> kHandingOver <--> kWriting. Only the first two look for a standby.
  enum class Phase : uint8_t { kRunning, kHandingOver, kWriting };

  // The seat that the map gives this process, and its role in it.
  struct Place {
    uint32_t shard = 0;
    bool primary = false;
    v1::Seat seat;
  };

  std::optional<Place> PlaceIn(const v1::ClusterMap& map) const;
  // Edits the map, if the process still has the same place in it.
  bool Update(const Place& place, Pool::Edit edit);

  // All of these are called with `tick_` held.
  void Tick();
  // Brings the shard host and the standby session in line with the map.
  std::optional<Place> TrackMap(const v1::ClusterMap& map);
  void CloseShardHost();
  void ActAsSpare(const Pool::View& view);

  void ActAsStandby(const Place& place, const Pool::View& view);
  // Makes this standby the primary, if the newest seat and processes are `called_for`.
  void TakeOver(const Place& place, bool in_any_case,
                absl::FunctionRef<bool(const v1::Seat&, const Processes&)> called_for);
  void ActAsPrimary(const Place& place, const Pool::View& view);
  void DropStandby(const Place& place, std::string_view why);
  // Leaves out the spares that have failed as this shard's standby.
  Processes WithoutShunned(const Place& place, Processes processes) const;
  void FindStandby(const Place& place, const Pool::View& view);
  bool IsHealthy(const std::optional<Place>& place, const v1::ClusterMap& map) const;
  bool stopping() const { return phase_ != Phase::kRunning; }
  absl::Status disk() const { return runtime_.problems.Get(v1::Problem::DISK); }

  // The steps of Stop, which take `tick_` themselves.
  void SetPhase(Phase phase);
  // Follows the map until the process has lost its place, or that has no standby which could take
  // over, or the time is up.
  std::optional<Place> AwaitRelief(absl::Duration most);
  void StepDownAsStandby(ShardHost& own);
  absl::Status StopAsPrimary(ShardHost& own);
  // Whether a standby is on its way, or a spare could become one.
  bool ExpectsStandby(ShardHost& own);
  // Waits up to `patience` for a standby whose disk works, and returns whether it has taken over.
  bool HandOver(ShardHost& own, absl::Duration patience);
  absl::Status WriteState(ShardHost& own, absl::Duration disk_timeout);

  const NodeOptions& options_;
  Runtime& runtime_;
  Network& network_;
  Wakeup wakeup_;
  Pool pool_;

  mutable Mutex mu_;
  std::shared_ptr<ShardHost> shard_host_ ABSL_GUARDED_BY(mu_);

  Mutex tick_;
  std::function<void(bool)> on_health_;
  std::optional<bool> healthy_;
  std::unique_ptr<StandbySession> standby_session_;
  Phase phase_ = Phase::kRunning;
  // The tenure of a standby whose disk has failed a check.
  uint64_t unfit_standby_ = 0;
  // Since when etcd has been there to show who else is.
  absl::Time watching_since_ = absl::InfiniteFuture();
  // Standbys that were dropped, by incarnation, and until when they are passed over.
  std::map<uint64_t, absl::Time> shunned_;
  absl::Duration shunning_;
  uint64_t unopened_ = 0;
  std::string obstacle_;

  std::atomic<bool> ended_ = false;
  Task thread_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_HOST_POOL_AGENT_H_
