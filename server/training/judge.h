// What the leader decides about a job's teams.

#ifndef PARAMD_SERVER_TRAINING_JUDGE_H_
#define PARAMD_SERVER_TRAINING_JUDGE_H_

#include "absl/time/time.h"
#include "proto/state.pb.h"
#include "server/training/catalog.h"
#include "server/training/trainer.h"

namespace paramd {

// If there are more than `most` trainers, lists for forgetting a quarter of them that have no seat:
// those that have left, and then those that have been silent longest.
void ChooseForgotten(const Catalog& catalog, const Trainers& trainers, size_t most,
                     v1::Verdict& verdict);

// Empty if nothing is to change. `gone` are those to be dropped in any case.
v1::Verdict JudgeTeams(const Catalog& catalog, const Trainers& trainers, TrainerIds gone,
                       const TrainerIds& unfinished, absl::Time now);

}  // namespace paramd

#endif  // PARAMD_SERVER_TRAINING_JUDGE_H_
