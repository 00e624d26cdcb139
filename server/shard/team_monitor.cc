#include "server/shard/team_monitor.h"

namespace paramd {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);

}  // namespace

absl::Status AskForReview(PeerClients& peers, v1::PeerRequest::Review review) {
  return peers.Call(kLeader, std::move(review), Now() + absl::Seconds(10)).status();
}

bool TeamMonitor::WatchJob(Job& job, bool ticked) {
  const bool leads = shard_.options.shard == kLeader;
  const Liveness::Needs needs = job.liveness().Watch();
  // A trainer often loads many tensors in a row. To wait for the next tick gives them one cut.
  const bool uneven = leads && job.Inspect(&JobState::recounted);
  if (needs.team_change || !needs.overdue.empty() || (uneven && ticked)) {
    v1::PeerRequest::Review review;
    review.set_job(job.name());
    review.mutable_overdue()->Assign(needs.overdue.begin(), needs.overdue.end());
    review.set_if_needed(leads);
    failed_ |= !AskForReview(shard_.peers, std::move(review)).ok();
  }
  return needs.watching || uneven;
}

void TeamMonitor::Watch(const Notification& halted) {
  bool watching = false;
  while (!halted.notified()) {
    const absl::Time asleep = Now();
    // News must not have it ask again at once for what has just failed.
    if (std::exchange(failed_, false)) halted.WaitFor(5 * kTick);
    shard_.team_news.WaitFor(watching ? kTick : absl::InfiniteDuration());
    const absl::Duration slept = Now() - asleep;
    // If this process was paused, trainers were not silent: it was deaf.
    const bool was_deaf = !std::exchange(watching, false) || slept > 20 * kTick;
    if (!shard_.life.is_serving()) continue;
    for (const JobPtr& job : shard_.jobs.All()) {
      if (was_deaf) job->liveness().Forgive();
      watching |= WatchJob(*job, /*ticked=*/slept >= kTick);
    }
  }
}

}  // namespace paramd
