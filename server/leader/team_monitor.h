#ifndef PARAMD_SERVER_LEADER_TEAM_MONITOR_H_
#define PARAMD_SERVER_LEADER_TEAM_MONITOR_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "server/leader/coordinator.h"
#include "server/peers/peer_clients.h"
#include "server/shard/shard.h"

namespace paramd {

// Keeps rounds moving. Every shard watches its own teams; the leader changes them, through a cut.
// Thread-safe.
class TeamMonitor {
 public:
  TeamMonitor(const NodeOptions& options, Shard& shard, Coordinator& coordinator,
              PeerClients& peers)
      : options_(options), shard_(shard), coordinator_(coordinator), peers_(peers) {}

  // Returns after `halted` and a ring of the shard's wakeup. It sleeps while no team has a seat.
  void Watch(const Notification& halted);

  // On the leader: has all shards follow a team change, which also drops the `overdue` trainers. It
  // makes no cut if it sees no need, unless it is to `in_any_case`.
  absl::Status Review(const std::string& job, absl::Span<const uint64_t> overdue,
                      absl::Time deadline, bool in_any_case = false);

  // The same from any shard. Without `overdue` trainers, the leader makes a cut in any case.
  absl::Status AskForReview(const std::string& job, absl::Span<const uint64_t> overdue);

 private:
  const NodeOptions& options_;
  Shard& shard_;
  Coordinator& coordinator_;
  PeerClients& peers_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_TEAM_MONITOR_H_
