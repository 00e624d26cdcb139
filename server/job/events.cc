#include "server/job/events.h"

namespace paramd {

PushBegun PushBegun::FromProto(const v1::TrainerProgress& progress) {
  Trainer trainer = Trainer::FromProto(progress);
  if (trainer.push) trainer.push->outcomes = std::move(trainer.outcomes);
  return {{progress.trainer(), progress.begun()}, std::move(trainer.name), std::move(trainer.push)};
}

void PushBegun::ToProto(v1::TrainerProgress& progress) const {
  progress.set_trainer(id.trainer);
  progress.set_name(trainer_name);
  progress.set_begun(id.sequence);
  if (!push) return;
  if (push->rank) progress.set_rank(*push->rank);
  progress.mutable_outcomes()->Assign(push->outcomes.begin(), push->outcomes.end());
  push->ToProto(*progress.mutable_push());
}

PartApplied PartApplied::FromProto(const v1::Event::Part& part) {
  PartApplied applied{part.trainer(), part.last(), part.reply().rows_skipped()};
  for (const v1::Outcome& outcome : part.reply().outcomes())
    applied.discarded.push_back(outcome.generation());
  return applied;
}

}  // namespace paramd
