#ifndef PARAMD_SERVER_SHARD_STANDBY_SESSION_H_
#define PARAMD_SERVER_SHARD_STANDBY_SESSION_H_

#include <atomic>
#include <memory>

#include "server/log/log_shipper.h"
#include "server/peers/peer_clients.h"
#include "server/shard/shard.h"

namespace paramd {

// A primary's dealings with one standby: it seeds it in the background, and keeps its log shipper.
// To destroy it is to go on without the standby, which the map must allow.
class StandbySession {
 public:
  // `changed` is called when the stage rises, or the shipper fails.
  StandbySession(Shard& shard, const PeerClients& peers, uint32_t index, const v1::Process& standby,
                 std::function<void()> changed);
  ~StandbySession();

  const v1::Process& standby() const { return standby_; }
  LogShipper& shipper() const { return *shipper_; }
  v1::Seat::Stage stage() const { return stage_; }

 private:
  absl::Status Seed();
  // Has the standby fetch its parts of the snapshots, and again whenever a later fetch has failed.
  void KeepStocked();
  void Reach(v1::Seat::Stage stage);

  Shard& shard_;
  const v1::Process standby_;
  const std::function<void()> changed_;
  std::shared_ptr<LogShipper> shipper_;
  std::atomic<v1::Seat::Stage> stage_ = v1::Seat::SEEDING;
  Notification ended_;
  Task seeder_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_STANDBY_SESSION_H_
