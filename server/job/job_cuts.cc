#include "server/job/job_cuts.h"

#include "proto/base/messages.h"
#include "spdlog/spdlog.h"

namespace paramd {

void JobCuts::Hold() {
  const MutexLock lock(core_.mu);
  core_.gate.Hold(Now() + core_.settings.limits.hold);
}

absl::Status JobCuts::Drain(const v1::JobState& begun_elsewhere, bool finish) {
  if (const MutexLock lock(core_.mu); !core_.gate.KeepHolding())
    return absl::UnavailableError("the hold for a cut has expired");
  for (const v1::TrainerProgress& progress : begun_elsewhere.trainers()) CatchUp(progress);
  if (finish) Mark(AwaitOpenPushes());
  const MutexLock lock(core_.mu);
  core_.gate.Close();
  return core_.gate.is(Gate::State::kStopped) ? absl::UnavailableError("the shard is stopping")
                                              : absl::OkStatus();
}

void JobCuts::CatchUp(const v1::TrainerProgress& progress) {
  const uint64_t trainer = progress.trainer();
  {
    // The last part of the trainer's previous push may still be on its way out.
    const MutexLock lock(
        core_.mu, [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !core_.gate.is_inside(trainer); });
    if (core_.gate.is(Gate::State::kStopped)) return;
    core_.gate.Enter(trainer);
  }
  ChangeLog::Transaction transaction(core_.log);
  const MutexLock lock(core_.mu);
  core_.state.Apply(PushBegun::FromProto(progress));
  transaction.End();
  core_.gate.Leave(trainer);
}

// It waits for as long as parts keep coming, and gives up on trainers once all have been silent.
v1::Event::Marks JobCuts::AwaitOpenPushes() {
  const MutexLock lock(core_.mu);
  JobState& state = core_.state;
  const Gate& gate = core_.gate;
  const CutLimits& limits = core_.settings.limits;
  std::vector<uint64_t> awaited;
  for (const auto& [id, trainer] : state.trainers()) {
    if (trainer.is_open() && !trainer.overdue) awaited.push_back(id);
  }
  for (const absl::Time limit = Now() + limits.drain;
       !awaited.empty() && gate.is(Gate::State::kHolding) && Now() < limit;) {
    const auto has_moved = [&, seen = state.changes()]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return state.changes() != seen || !gate.is(Gate::State::kHolding);
    };
    if (!core_.mu.AwaitUntil(has_moved, Now() + limits.silence) && gate.is_empty()) break;
    std::erase_if(awaited, [&](uint64_t id) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return !state.trainers()[id].is_open();
    });
  }
  v1::Event::Marks marks;
  if (gate.is(Gate::State::kHolding))
    marks.mutable_overdue()->Assign(awaited.begin(), awaited.end());
  return marks;
}

void JobCuts::Mark(const v1::Event::Marks& marks) {
  if (marks.ByteSizeLong() == 0) return;
  ChangeLog::Transaction transaction(core_.log);
  const MutexLock lock(core_.mu);
  if (!core_.gate.is(Gate::State::kStopped)) core_.state.Apply(marks);
  transaction.End();
}

void JobCuts::Release(bool drained) {
  v1::Event::Marks marks;
  marks.set_drained(drained);
  Mark(marks);
  const MutexLock lock(core_.mu);
  core_.gate.Open();
}

void JobCuts::Stop() {
  const MutexLock lock(core_.mu);
  core_.gate.Stop();
}

void JobCuts::SkipTo(const v1::JobState& begun_elsewhere) {
  const MutexLock lock(core_.mu);
  for (const v1::TrainerProgress& progress : begun_elsewhere.trainers())
    core_.state.Skip(progress, /*missed=*/true);
}

void JobCuts::ChangeTeams(const v1::TeamChange& change) {
  const ChangeLog::Transaction transaction(core_.log);
  const MutexLock lock(core_.mu);
  if (change.number() <= core_.state.team_change().number() || core_.gate.is(Gate::State::kStopped))
    return;
  for (const uint64_t id : change.gone()) {
    const Trainer* trainer = core_.state.FindTrainer(id);
    if (trainer == nullptr || trainer->wish == v1::HeartbeatRequest::LEAVE || !core_.settings.leads)
      continue;
    ++core_.traffic.trainers_dropped;
    spdlog::warn("job {}: {} is dropped from its rounds, {:.1f} s after it was last heard from",
                 Quoted(core_.name), trainer->Label(id),
                 absl::ToDoubleSeconds(Now() - trainer->heard));
  }
  core_.state.Apply(change);
}

void JobCuts::CutShort(absl::Span<const uint64_t> trainers) {
  v1::Event::Marks marks;
  marks.mutable_cut_short()->Assign(trainers.begin(), trainers.end());
  Mark(marks);
  rounds_.StepAll();
}

}  // namespace paramd
