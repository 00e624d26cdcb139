// What the leader decides about a job's teams.

#ifndef PARAMD_SERVER_JOB_TEAM_POLICY_H_
#define PARAMD_SERVER_JOB_TEAM_POLICY_H_

#include "absl/time/time.h"
#include "proto/state.pb.h"
#include "server/job/catalog.h"
#include "server/job/trainer.h"

namespace paramd {

// If there are more than `most` trainers, lists for forgetting a quarter of them that are in no
// team: those that have left, and then those that have been silent longest.
void ChooseForgotten(const Catalog& catalog, const Trainers& trainers, size_t most,
                     v1::TeamChange& team_change);

// Empty if nothing is to change. `gone` are those to be dropped in any case.
v1::TeamChange ProposeTeamChange(const Catalog& catalog, const Trainers& trainers, TrainerIds gone,
                                 const TrainerIds& unfinished, absl::Time now);

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_TEAM_POLICY_H_
