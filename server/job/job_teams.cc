// A job's waiting: for other trainers, for versions, and for the leader's team changes.

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "server/job/job.h"
#include "server/job/team_policy.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

absl::Time Until(uint32_t wait_millis, absl::Time deadline) {
  return wait_millis == 0 ? deadline : std::min(deadline, Now() + absl::Milliseconds(wait_millis));
}

// The answer to a caller whose wait is not over.
absl::Status KeepWaiting(uint32_t wait_millis, std::string reason, v1::Values& reply) {
  if (wait_millis == 0) return absl::UnavailableError(reason);
  reply.set_waiting(std::move(reason));
  return absl::OkStatus();
}

template <typename Ids>
TrainerIds SetOf(const Ids& ids) {
  return {ids.begin(), ids.end()};
}

}  // namespace

std::string Job::WaitsFor(const Team& team) const {
  constexpr size_t kMostNamed = 4;
  const std::vector<uint64_t> blockers = team.Blockers();
  if (blockers.empty()) {
    const size_t missing = team.Missing();
    if (missing == 0) return team.has_sealed() ? "its step" : "the leader to let a trainer in";
    return absl::StrFormat("%d more %s to join the %d here", missing,
                           missing == 1 ? "trainer" : "trainers", team.joining());
  }
  std::string text;
  for (const uint64_t id : blockers | std::views::take(kMostNamed)) {
    const auto trainer = trainers_.find(id);
    absl::StrAppend(&text, text.empty() ? "" : ", ",
                    (trainer == trainers_.end() ? Trainer() : trainer->second).Label(id));
  }
  if (blockers.size() > kMostNamed)
    absl::StrAppend(&text, " and ", blockers.size() - kMostNamed, " more");
  return text;
}

bool Job::IsHeld(uint64_t id) {
  const auto trainer = trainers_.find(id);
  if (trainer == trainers_.end() || trainer->second.is_open()) return false;
  // Only a round can lose a gradient to the next.
  return std::ranges::any_of(
      trainer->second.teams, [&](uint64_t generation) ABSL_NO_THREAD_SAFETY_ANALYSIS {
        const Entry* entry = catalog_.Find(generation);
        return entry != nullptr && entry->Buffers(v1::PushRequest::GRADIENT) &&
               entry->team->Holds(id);
      });
}

absl::Status Job::AwaitTeams(const v1::PushRequest& request, absl::Time deadline,
                             PushMessage& message, v1::Values& reply) {
  const absl::Time until = Until(request.wait_millis(), deadline);
  for (const uint64_t generation : std::vector(trainers_[request.trainer()].teams)) {
    const auto holder = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> const Entry* {
      const Entry* entry = catalog_.Find(generation);
      return entry != nullptr && entry->team != nullptr && entry->team->Holds(request.trainer())
                 ? entry
                 : nullptr;
    };
    if (holder() != nullptr) message.Suspend();
    const absl::Status status = AwaitGate(
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          return gate_ != Gate::kClosed && holder() == nullptr;
        },
        until);
    if (status.ok()) continue;
    if (gate_ == Gate::kStopped) return status;
    const Entry* entry = holder();
    return KeepWaiting(request.wait_millis(),
                       entry == nullptr ? std::string(status.message())
                                        : absl::StrCat(Quoted(entry->name()), " waits for ",
                                                       WaitsFor(*entry->team)),
                       reply);
  }
  return absl::OkStatus();
}

absl::Status Job::AwaitVersions(const v1::PullRequest& request, absl::Time deadline,
                                v1::Values& reply) {
  if (request.await().empty()) return absl::OkStatus();
  const absl::Time until = Until(request.wait_millis(), deadline);
  for (const v1::Step& wanted : request.await()) {
    ASSIGN_OR_RETURN(const Entry* found, catalog_.Find(wanted.name(), wanted.generation()));
    const uint64_t generation = found->generation;
    const auto reached = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      const Entry* entry = catalog_.Find(generation);
      return gate_ != Gate::kClosed && (entry == nullptr || entry->settled() >= wanted.version());
    };
    const absl::Status status = AwaitGate(reached, until);
    if (gate_ == Gate::kStopped || gate_ == Gate::kClosed) return status;
    ASSIGN_OR_RETURN(const Entry* entry, catalog_.Find(wanted.name(), generation));
    if (status.ok()) continue;
    return KeepWaiting(request.wait_millis(),
                       absl::StrFormat("%s is at version %d, and not yet at %d",
                                       Quoted(entry->name()), entry->settled(), wanted.version()),
                       reply);
  }
  return absl::OkStatus();
}

void Job::StepRounds(absl::Span<const uint64_t> generations) {
  struct Work {
    uint64_t generation;
    std::shared_ptr<Tensor> tensor;
    std::shared_ptr<const Round> round;
    Round::Result result;
  };
  while (true) {
    std::vector<Work> ready;
    for (const uint64_t generation : generations) {
      const Entry* entry = catalog_.Find(generation);
      std::shared_ptr<const Round> round =
          entry == nullptr || entry->team == nullptr ? nullptr : entry->team->TakeReady();
      if (round != nullptr) ready.push_back({generation, entry->tensor, std::move(round)});
    }
    if (ready.empty()) return;
    ++inside_;
    mu_.unlock();
    for (Work& work : ready) work.result = work.round->Apply(work.generation, *work.tensor, log_);
    mu_.lock();
    --inside_;
    ++changes_;
    for (const Work& work : ready) {
      log_.Append([&](v1::Event& event) {
        event.mutable_stepped()->set_generation(work.generation);
        event.mutable_stepped()->set_rows_skipped(work.result.rows_skipped);
        event.mutable_stepped()->set_squared_norm(work.result.squared_norm);
      });
      EndRound(catalog_.Find(work.generation), *work.round, work.result);
    }
  }
}

void Job::EndRound(Entry* entry, const Round& round, Round::Result result) {
  if (entry != nullptr) entry->team->Applied(*entry);
  if (result.rows_skipped == 0 && !round.is_probe()) return;
  const bool vetoed = std::ranges::any_of(
      round.contributions,
      [](const Contribution& contribution) { return contribution.terms.veto(); });
  for (const Contribution& contribution : round.contributions) {
    const auto found = trainers_.find(contribution.terms.trainer());
    if (found == trainers_.end()) continue;
    Trainer& trainer = found->second;
    trainer.rows_skipped += result.rows_skipped;
    trainer.round.set_squared_norm(trainer.round.squared_norm() + result.squared_norm);
    if (vetoed) trainer.round.set_vetoed(true);
  }
}

void Job::StepRounds() {
  const ChangeLog::Transaction transaction(log_);
  const MutexLock lock(mu_);
  const auto generations = std::views::keys(catalog_.with_teams());
  if (gate_ != Gate::kStopped) StepRounds(std::vector(generations.begin(), generations.end()));
}

bool Job::Hear(const v1::HeartbeatRequest& request) {
  const MutexLock lock(mu_);
  if (!request.dead().empty()) {
    bool any = false;
    for (auto& [id, trainer] : trainers_) {
      if (trainer.name != request.dead()) continue;
      trainer.wish = v1::HeartbeatRequest::LEAVE;
      any = true;
    }
    return any;
  }
  const auto found = trainers_.find(request.trainer());
  if (found == trainers_.end()) return false;
  found->second.heard = Now();
  found->second.finished = std::max(found->second.finished, request.finished());
  if (request.wish() == v1::HeartbeatRequest::STAY) return false;
  found->second.wish = request.wish();
  return true;
}

void Job::Forgive() {
  const MutexLock lock(mu_);
  forgiven_ = Now();
  for (const auto& [generation, entry] : catalog_.with_teams()) {
    entry->team->ForgetWait();
    for (const auto& [id, participant] : entry->team->participants()) {
      if (const auto trainer = trainers_.find(id); trainer != trainers_.end())
        trainer->second.heard = forgiven_;
    }
  }
}

Job::Needs Job::Watch(bool judges) {
  const MutexLock lock(mu_);
  const absl::Time now = Now();
  Needs needs;
  TrainerIds overdue;
  for (const auto& [generation, entry] : catalog_.with_teams()) {
    Team& team = *entry->team;
    needs.watching |= !team.participants().empty();
    if (team.Waited(now) <= absl::Seconds(team.mode().idle_seconds())) continue;
    for (const uint64_t trainer : team.Blockers()) overdue.insert(trainer);
  }
  needs.overdue.assign(overdue.begin(), overdue.end());
  needs.team_change =
      judges && needs.watching && JudgeTeams(catalog_, trainers_, {}, {}, now).ByteSizeLong() > 0;
  // Another shard can have more than the leader, if trainers push to it alone. A cut evens that
  // out.
  needs.team_change |= trainers_.size() > settings_.remembered_trainers * (judges ? 1 : 2);
  return needs;
}

v1::TeamChange Job::Judge(absl::Span<const uint64_t> overdue, const TrainerIds& unfinished) {
  const MutexLock lock(mu_);
  const absl::Time now = Now();
  // They may have been waiting for a shard that has only just come back.
  if (now - forgiven_ < absl::Seconds(1)) overdue = {};
  v1::TeamChange team_change = JudgeTeams(catalog_, trainers_, SetOf(overdue), unfinished, now);
  ChooseForgotten(catalog_, trainers_, settings_.remembered_trainers, team_change);
  return team_change;
}

void Job::Follow(const v1::TeamChange& team_change) {
  const ChangeLog::Transaction transaction(log_);
  const MutexLock lock(mu_);
  // The job without a name stands for all that the shard does not have.
  if (team_change.number() <= team_change_.number() || gate_ == Gate::kStopped || name_.empty())
    return;
  log_.Append([&](v1::Event& event) { *event.mutable_team_change() = team_change; });
  for (const uint64_t id : team_change.gone()) {
    const auto trainer = trainers_.find(id);
    if (trainer == trainers_.end() || trainer->second.wish == v1::HeartbeatRequest::LEAVE ||
        !settings_.leads)
      continue;
    ++traffic_.trainers_dropped;
    spdlog::warn("job {}: {} is dropped from its rounds, {:.1f} s after it was last heard from",
                 Quoted(name_), trainer->second.Label(id),
                 absl::ToDoubleSeconds(Now() - trainer->second.heard));
  }
  Obey(team_change);
}

void Job::KeepRecord(uint64_t id, const Trainer& trainer) {
  Entry* holder = trainer.push ? catalog_.Find(trainer.push->record_holder) : nullptr;
  if (holder == nullptr || !holder->Buffers(trainer.push->kind) ||
      holder->team->InOpenRound({id, trainer.begun}) || trainer.WasDiscarded(holder->generation))
    return;
  holder->records[trainer.rank.value_or(0)] = trainer.push->record;
}

void Job::Obey(const v1::TeamChange& team_change) {
  // What a shard that has crashed remembers may have been forgotten since. Its peers have the rest.
  if (team_change_.number() == 0 && team_change.horizon() > 0)
    std::erase_if(trainers_, [](const auto& trainer) { return trainer.second.outdated; });
  team_change_ = team_change;
  for (const uint64_t id : team_change.forget()) {
    const auto trainer = trainers_.find(id);
    if (trainer == trainers_.end()) continue;
    if (trainer->second.is_open()) Close(id, trainer->second);
    trainers_.erase(trainer);
  }
  ++changes_;
  RecountProgress();
  const TrainerIds gone = SetOf(team_change.gone());
  memory_.ReleaseIf([&](uint64_t trainer, absl::Time /*asked*/) { return gone.contains(trainer); });
  const TrainerIds paused = SetOf(team_change.paused());
  const TrainerIds unfinished = SetOf(team_change.unfinished());
  const TrainerIds abandoned = SetOf(team_change.abandoned());
  const TrainerIds admit = SetOf(team_change.admit());
  const TrainerIds close = SetOf(team_change.close());
  for (const auto& [generation, entry] : catalog_.with_teams()) {
    for (const uint64_t id :
         entry->team->Follow({gone, paused, unfinished, abandoned, admit.contains(generation),
                              close.contains(generation)},
                             *entry)) {
      if (const auto trainer = trainers_.find(id); trainer != trainers_.end())
        trainer->second.Discard(generation);
    }
  }
  for (const uint64_t id : unfinished) {
    const auto found = trainers_.find(id);
    if (found == trainers_.end() || !(gone.contains(id) || paused.contains(id))) continue;
    Trainer& trainer = found->second;
    if (!trainer.is_open()) continue;
    if (!abandoned.contains(id)) KeepRecord(id, trainer);
    // If the push is closed later, its record must not replace that of the rank's next trainer.
    trainer.push->record_holder = 0;
  }
}

uint64_t Job::horizon() const {
  const MutexLock lock(mu_);
  return team_change_.horizon();
}

v1::TeamChange Job::team_change() const {
  const MutexLock lock(mu_);
  return team_change_;
}

void Job::DescribeTrainers(v1::ShardStatus& status) {
  const MutexLock lock(mu_);
  const absl::Time now = Now();
  absl::flat_hash_map<uint64_t, v1::TrainerStatus> seated;
  std::map<std::string, v1::Wait> waits;
  for (const auto& [generation, entry] : catalog_.with_teams()) {
    Team& team = *entry->team;
    for (const auto& [id, participant] : team.participants()) {
      v1::TrainerStatus& trainer = seated[id];
      trainer.set_state(static_cast<v1::TrainerStatus::State>(
          v1::TrainerStatus::JOINING + static_cast<int>(participant.role())));
      trainer.set_lag(std::max(trainer.lag(), team.LagOf(participant)));
    }
    if (team.joining() == 0 && team.Blockers().empty()) continue;
    v1::Wait& wait = waits[WaitsFor(team)];
    if (wait.tensor().empty() || entry->name() < wait.tensor()) wait.set_tensor(entry->name());
    wait.set_tensors(wait.tensors() + 1);
    wait.set_seconds(std::max(wait.seconds(), absl::ToDoubleSeconds(team.Waited(now))));
  }
  for (auto& [whom, wait] : waits) {
    wait.set_waiting_for(whom);
    *status.add_waits() = std::move(wait);
  }
  for (const auto& [id, trainer] : trainers_) {
    const auto participant = seated.find(id);
    const bool left =
        trainer.wish == v1::HeartbeatRequest::LEAVE || now - trainer.heard > absl::Minutes(1);
    if (participant == seated.end() && left) continue;
    v1::TrainerStatus& out = *status.add_trainers();
    out.set_lag(trainer.staleness);
    if (participant != seated.end()) out = participant->second;
    out.set_trainer(id);
    out.set_name(trainer.name);
    if (trainer.rank) out.set_rank(*trainer.rank);
    out.set_step(trainer.begun);
    out.set_silent_seconds(absl::ToDoubleSeconds(now - trainer.heard));
  }
  std::ranges::sort(*status.mutable_trainers(), {}, [](const v1::TrainerStatus& t) {
    return std::tuple(t.rank(), t.name(), t.trainer());
  });
}

}  // namespace paramd
