#ifndef PARAMD_SERVER_LEADER_TEAM_REVIEW_H_
#define PARAMD_SERVER_LEADER_TEAM_REVIEW_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/job/job.h"
#include "server/leader/coordinator.h"

namespace paramd {

// Has all shards apply one team change at a cut, which also drops the overdue trainers.
absl::Status ReviewTeams(Coordinator& coordinator, Job& job, const v1::PeerRequest::Review& review,
                         absl::Time deadline);

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_TEAM_REVIEW_H_
