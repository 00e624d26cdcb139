#ifndef PARAMD_SERVER_CLUSTER_MEMBER_H_
#define PARAMD_SERVER_CLUSTER_MEMBER_H_

#include <functional>
#include <memory>
#include <thread>

#include "server/cluster/doorbell.h"
#include "server/cluster/mirror.h"
#include "server/cluster/tenure.h"
#include "server/pool/pool.h"

namespace paramd {

// A process in a pool. It takes the seat that the map gives it, and makes the changes to the map
// that concern that seat: each process sees to its own. Thread-safe.
class Member {
 public:
  // `cluster` is that of the data directory, or 0. `options` must outlive the member.
  Member(const NodeOptions& options, FileSystem& fs, Network& network, Registry& registry,
         uint64_t cluster);
  ~Member();

  Pool& pool() { return pool_; }
  // Null for a spare.
  std::shared_ptr<Tenure> tenure() const;

  // `on_health` is told whether the process could be done without, or serves.
  void Start(std::function<void(bool)> on_health);
  // Has it look at once whether there is anything to do.
  void Wake() { doorbell_.Ring(); }
  // Hands the shard to its standby. If it has none, it writes its state.
  absl::Status Stop();

 private:
  // The process's own.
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
  // Brings the tenure and the mirror in line with the map.
  std::optional<Place> Follow(const v1::ClusterMap& map);
  void EndTenure();
  void ActAsSpare(const Pool::View& view);
  bool MayReseat(const v1::Seat& seat, const Processes& processes) const;
  void ActAsStandby(const Place& place, const Pool::View& view);
  void ActAsPrimary(const Place& place, const Pool::View& view);
  void DropStandby(const Place& place, std::string_view why);
  void FindStandby(const Place& place, const Pool::View& view);
  bool IsHealthy(const std::optional<Place>& place, const v1::ClusterMap& map) const;
  // Ticks until the process has lost its place, or that has become one without a standby.
  std::optional<Place> AwaitRelief(absl::Duration most);

  const NodeOptions& options_;
  FileSystem& fs_;
  Network& network_;
  Doorbell doorbell_;
  Pool pool_;

  mutable absl::Mutex mu_;
  std::shared_ptr<Tenure> tenure_ ABSL_GUARDED_BY(mu_);

  absl::Mutex tick_;
  std::function<void(bool)> on_health_;
  std::optional<bool> healthy_;
  std::unique_ptr<Mirror> mirror_;
  bool stopping_ = false;
  // Since when etcd has been there to show who else is.
  absl::Time watching_since_ = absl::InfiniteFuture();
  // Standbys that were dropped, by incarnation, and until when they are passed over.
  std::map<uint64_t, absl::Time> shunned_;
  absl::Duration shunning_;
  uint64_t unopened_ = 0;
  std::string obstacle_;

  std::atomic<bool> ended_ = false;
  std::jthread thread_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CLUSTER_MEMBER_H_
