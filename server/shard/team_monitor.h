#ifndef PARAMD_SERVER_SHARD_TEAM_MONITOR_H_
#define PARAMD_SERVER_SHARD_TEAM_MONITOR_H_

#include "absl/status/status.h"
#include "proto/base/notification.h"
#include "server/job/job.h"
#include "server/peers/peer_clients.h"
#include "server/shard/shard_core.h"

namespace paramd {

// Keeps rounds moving. Every primary watches its own teams, and asks the leader to change them.
class TeamMonitor {
 public:
  explicit TeamMonitor(ShardCore& shard) : shard_(shard) {}

  // Returns after `halted` and the interruption of the shard. It sleeps while no team has a
  // participant.
  void Watch(const Notification& halted);

 private:
  // Returns whether it has to look again soon.
  bool WatchJob(Job& job, bool ticked);

  ShardCore& shard_;
  bool failed_ = false;
};

// Has the leader make a cut of the job, in which the teams change as they need to.
absl::Status AskForReview(PeerClients& peers, v1::PeerRequest::Review review);

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_TEAM_MONITOR_H_
