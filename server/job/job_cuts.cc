// A job's side of a cut, and the state that a cut saves and a start takes on.

#include <algorithm>
#include <utility>

#include "proto/base/environment.h"
#include "server/job/job.h"

namespace paramd {

void Job::AwaitZero(const int& count) {
  const auto zero = [&] { return count == 0; };
  mu_.Await(zero);
}

void Job::Hold() {
  const MutexLock lock(mu_);
  // A gate that an unfinished cut has closed stays closed.
  if (gate_ == Gate::kClosed || gate_ == Gate::kStopped) return;
  gate_ = Gate::kHolding;
  hold_expiry_ = Now() + settings_.limits.hold;
  AwaitZero(beginning_);
}

void Job::BeginFor(const v1::TrainerProgress& progress) {
  Trainer& trainer = trainers_[progress.trainer()];
  if (trainer.begun >= progress.begun()) return;
  Trainer theirs = Trainer::FromProto(progress);
  trainer.name = theirs.name;
  if (trainer.is_open()) Close(progress.trainer(), trainer);
  ++changes_;
  if (!theirs.push) {
    trainer.begun = trainer.whole = theirs.begun;
    return;
  }
  theirs.push->outcomes = std::move(theirs.outcomes);
  BeginPush(trainer, theirs.begun, *std::move(theirs.push));
  Count({progress.trainer(), trainer.begun}, *trainer.push, &trainer);
}

void Job::AwaitOpenPushes() {
  std::vector<Trainer*> awaited;
  for (auto& [id, trainer] : trainers_) {
    if (trainer.is_open() && !trainer.overdue) awaited.push_back(&trainer);
  }
  const absl::Time limit = Now() + settings_.limits.drain;
  while (!awaited.empty() && gate_ == Gate::kHolding && Now() < limit) {
    const uint64_t seen = changes_;
    const auto moved = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return changes_ != seen || gate_ != Gate::kHolding;
    };
    if (!mu_.AwaitUntil(moved, Now() + settings_.limits.silence) && inside_ == 0) break;
    std::erase_if(awaited, [](const Trainer* trainer) { return !trainer->is_open(); });
  }
  for (Trainer* trainer : awaited) {
    trainer->overdue = gate_ == Gate::kHolding;
    if (trainer->overdue) Settle(*trainer);
  }
}

absl::Status Job::Drain(const v1::JobState& begun_elsewhere, bool finish) {
  {
    const MutexLock lock(mu_);
    if (gate_ == Gate::kOpen) return absl::UnavailableError("the hold for a cut has expired");
    hold_expiry_ = absl::InfiniteFuture();
  }
  for (const v1::TrainerProgress& progress : begun_elsewhere.trainers()) {
    // The last part of the trainer's previous push may still be on its way out.
    const auto idle = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return !busy_.contains(progress.trainer());
    };
    mu_.lock();
    mu_.Await(idle);
    busy_.insert(progress.trainer());
    mu_.unlock();
    const ChangeLog::Transaction transaction(log_);
    log_.Append([&](v1::Event& event) { *event.mutable_begin() = progress; });
    const MutexLock lock(mu_);
    BeginFor(progress);
    busy_.erase(progress.trainer());
  }
  const MutexLock lock(mu_);
  if (finish) AwaitOpenPushes();
  if (gate_ == Gate::kStopped) return absl::UnavailableError("the shard is stopping");
  gate_ = Gate::kClosed;
  AwaitZero(inside_);
  return absl::OkStatus();
}

void Job::Release(bool drained) {
  const MutexLock lock(mu_);
  if (gate_ == Gate::kStopped) return;
  gate_ = Gate::kOpen;
  hold_expiry_ = absl::InfiniteFuture();
  recounted_ &= !drained;
  for (auto& [id, trainer] : trainers_) {
    if (drained && !trainer.is_open()) trainer.push.reset();
  }
  RecountProgress();
}

bool Job::recounted() const {
  const MutexLock lock(mu_);
  return recounted_;
}

void Job::Stop() {
  const MutexLock lock(mu_);
  gate_ = Gate::kStopped;
  AwaitZero(inside_);
}

v1::JobState Job::State() const {
  const MutexLock lock(mu_);
  v1::JobState state;
  state.set_job(name_);
  state.set_changes(changes_);
  if (team_change_.number() != 0) *state.mutable_team_change() = team_change_;
  for (const auto& [id, trainer] : trainers_) {
    v1::TrainerProgress& progress = *state.add_trainers();
    progress.set_trainer(id);
    trainer.ToProto(progress);
  }
  return state;
}

void Job::Resume(const v1::JobState& state, bool exact) {
  const MutexLock lock(mu_);
  if (!exact) {
    for (const v1::TrainerProgress& progress : state.trainers())
      Skip(progress, /*missed=*/progress.whole() < progress.begun());
    return;
  }
  changes_ = state.changes();
  team_change_ = state.team_change();
  for (const v1::TrainerProgress& progress : state.trainers()) {
    trainers_[progress.trainer()] = Trainer::FromProto(progress);
  }
  RecountProgress();
}

void Job::Skip(const v1::TrainerProgress& progress, bool missed) {
  Trainer& trainer = trainers_[progress.trainer()];
  if (progress.begun() <= trainer.begun) missed = trainer.missed;
  const uint64_t begun = std::max(trainer.begun, progress.begun());
  trainer = {.name = progress.name(),
             .begun = begun,
             .whole = begun,
             .outdated = true,
             .teams = {progress.teams().begin(), progress.teams().end()},
             .missed = missed,
             .heard = absl::InfinitePast()};
  if (progress.has_rank()) trainer.rank = progress.rank();
}

void Job::SkipTo(const v1::JobState& begun_elsewhere) {
  const MutexLock lock(mu_);
  for (const v1::TrainerProgress& progress : begun_elsewhere.trainers())
    Skip(progress, /*missed=*/true);
}

}  // namespace paramd
