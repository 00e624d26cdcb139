#include "server/leader/team_review.h"

namespace paramd {

absl::Status ReviewTeams(Coordinator& coordinator, Job& job, const v1::PeerRequest::Review& review,
                         absl::Time deadline) {
  if (job.name().empty()) return absl::OkStatus();
  const absl::Span<const uint64_t> overdue = review.overdue();
  return coordinator.JobTurn(job.name(), "changing the members of a round", deadline, [&] {
    // One cut often serves several callers.
    const bool needed =
        (!review.if_needed() && overdue.empty()) || job.Inspect(&JobState::recounted);
    if (!needed && job.liveness().Propose(overdue, {}).ByteSizeLong() == 0) return absl::OkStatus();

    bool in_vain = false;
    const auto decide = [&](const Drained& drained) {
      v1::PeerRequest::Act act;
      v1::TeamChange& change = *act.mutable_team_change() =
          job.liveness().Propose(overdue, Unfinished(drained));
      in_vain = change.ByteSizeLong() == 0;
      for (const uint64_t trainer : Abandoned(drained)) change.add_abandoned(trainer);
      const v1::TeamChange last = job.Inspect(&JobState::team_change);
      change.set_number(std::max(coordinator.NewGeneration(), last.number() + 1));
      change.set_horizon(change.forget().empty() ? last.horizon() : change.number());
      return act;
    };
    RETURN_IF_ERROR(coordinator.Cut(job.name(), decide).status());
    return in_vain ? absl::UnavailableError("a push is not yet whole on every shard")
                   : absl::OkStatus();
  });
}

}  // namespace paramd
