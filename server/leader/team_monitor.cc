#include "server/leader/team_monitor.h"

#include "proto/base/environment.h"
#include "proto/placement.h"

namespace paramd {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);
constexpr absl::Duration kPatience = absl::Seconds(10);

}  // namespace

absl::Status TeamMonitor::Review(const std::string& job, absl::Span<const uint64_t> overdue,
                                 absl::Time deadline, bool in_any_case) {
  const JobPtr found = shard_.job(job);
  return coordinator_.Turn("changing the members of a round", deadline, [&] {
    // One cut often serves several callers.
    const bool needed = in_any_case || found->Inspect(&JobState::recounted);
    if (!needed && found->liveness().Propose(overdue, {}).ByteSizeLong() == 0)
      return absl::OkStatus();
    bool in_vain = false;
    const auto decide = [&](const Answers& drained) {
      v1::PeerRequest::Act act;
      *act.mutable_team_change() = found->liveness().Propose(overdue, Unfinished(drained));
      in_vain = act.team_change().ByteSizeLong() == 0;
      for (const uint64_t trainer : Abandoned(drained))
        act.mutable_team_change()->add_abandoned(trainer);
      act.mutable_team_change()->set_number(std::max(
          coordinator_.NewGeneration(), found->Inspect(&JobState::team_change).number() + 1));
      act.mutable_team_change()->set_horizon(act.team_change().forget().empty()
                                                 ? found->Inspect(&JobState::horizon)
                                                 : act.team_change().number());
      return act;
    };
    RETURN_IF_ERROR(coordinator_.Cut(job, decide).status());
    return in_vain ? absl::UnavailableError("a push is not yet whole on every shard")
                   : absl::OkStatus();
  });
}

absl::Status TeamMonitor::AskForReview(const std::string& job, absl::Span<const uint64_t> overdue) {
  const absl::Time deadline = Now() + kPatience;
  if (options_.shard == kLeader)
    return Review(job, overdue, deadline, /*in_any_case=*/overdue.empty());

  v1::PeerRequest request;
  request.mutable_review()->set_job(job);
  request.mutable_review()->mutable_overdue()->Assign(overdue.begin(), overdue.end());
  v1::PeerResponse response;
  return peers_.Call(kLeader, std::move(request), deadline, response);
}

void TeamMonitor::Watch(const Notification& halted) {
  bool watching = false;
  bool failed = false;
  while (!halted.notified()) {
    const absl::Time asleep = Now();
    if (failed) halted.WaitFor(5 * kTick);
    shard_.wakeup().WaitFor(watching ? kTick : absl::InfiniteDuration());
    // If this process was paused, trainers were not silent: it was deaf.
    const bool was_deaf = !std::exchange(watching, false) || Now() - asleep > 20 * kTick;
    failed = false;
    const bool ticked = Now() - asleep >= kTick;
    if (!shard_.AwaitServing(absl::InfinitePast()).ok()) continue;
    for (const JobPtr& job : shard_.jobs()) {
      if (was_deaf) job->liveness().Forgive();
      const Liveness::Needs needs = job->liveness().Watch();
      watching |= needs.watching;
      // A trainer often loads many tensors in a row. To wait for the next tick gives them one cut.
      const bool evens = options_.shard == kLeader && job->Inspect(&JobState::recounted);
      watching |= evens;
      if (!needs.team_change && needs.overdue.empty() && !(evens && ticked)) continue;
      failed |= !(options_.shard == kLeader ? Review(job->name(), needs.overdue, Now() + kPatience)
                                            : AskForReview(job->name(), needs.overdue))
                     .ok();
    }
  }
}

}  // namespace paramd
