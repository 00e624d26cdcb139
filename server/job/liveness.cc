#include "server/job/liveness.h"

#include <tuple>

#include "server/job/rounds.h"
#include "server/job/team_policy.h"

namespace paramd {

bool Liveness::Hear(const v1::HeartbeatRequest& request) {
  const MutexLock lock(core_.mu);
  Trainer* trainer = core_.state.FindTrainer(request.trainer());
  if (trainer == nullptr) return false;
  trainer->heard = Now();
  trainer->finished = std::max(trainer->finished, request.finished());
  if (request.wish() == v1::HeartbeatRequest::STAY) return false;
  trainer->wish = request.wish();
  return true;
}

bool Liveness::HearOfDeath(const std::string& name) {
  const MutexLock lock(core_.mu);
  bool any = false;
  for (auto& [id, trainer] : core_.state.trainers()) {
    if (trainer.name != name) continue;
    trainer.wish = v1::HeartbeatRequest::LEAVE;
    any = true;
  }
  return any;
}

void Liveness::Forgive() {
  const MutexLock lock(core_.mu);
  forgiven_ = Now();
  swept_ = absl::ToUnixMicros(forgiven_);
  for (const auto& [generation, entry] : core_.state.catalog().with_teams()) {
    entry->team->ForgetWait();
    for (const auto& [id, participant] : entry->team->participants()) {
      if (Trainer* trainer = core_.state.FindTrainer(id)) trainer->heard = forgiven_;
    }
  }
}

void Liveness::SettleSilentPushes(absl::Time now) {
  const absl::Time since = now - core_.settings.limits.silence;
  if (swept_.load(std::memory_order_relaxed) > absl::ToUnixMicros(since)) return;
  swept_ = absl::ToUnixMicros(now);
  const auto find_silent = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    v1::Event::Marks marks;
    // A cut is reading the state, or the shard is handing it over.
    if (core_.gate.is(Gate::State::kClosed) || core_.gate.is(Gate::State::kStopped)) return marks;
    for (const auto& [id, trainer] : core_.state.trainers()) {
      if (trainer.is_open() && !trainer.settled && trainer.heard < since &&
          !core_.gate.is_inside(id))
        marks.add_silent(id);
    }
    return marks;
  };
  // With a standby, a transaction waits for the push under way, and a pull mostly need not.
  if (const MutexLock lock(core_.mu); find_silent().silent().empty()) return;
  const ChangeLog::Transaction transaction(core_.log);
  const MutexLock lock(core_.mu);
  core_.state.Apply(find_silent());
}

Liveness::Needs Liveness::Watch() {
  const MutexLock lock(core_.mu);
  const absl::Time now = Now();
  const Catalog& catalog = core_.state.catalog();
  const Trainers& trainers = core_.state.trainers();
  Needs needs;
  TrainerIds overdue;
  for (const auto& [generation, entry] : catalog.with_teams()) {
    Team& team = *entry->team;
    needs.watching |= !team.participants().empty();
    if (team.Waited(now) <= absl::Seconds(team.mode().idle_seconds())) continue;
    for (const uint64_t trainer : team.Blockers()) overdue.insert(trainer);
  }
  needs.overdue.assign(overdue.begin(), overdue.end());
  const bool leads = core_.settings.leads;
  needs.team_change = leads && needs.watching &&
                      ProposeTeamChange(catalog, trainers, {}, {}, now).ByteSizeLong() > 0;
  // Another shard can remember more than the leader, if trainers push to it alone. A cut evens that
  // out.
  needs.team_change |= trainers.size() > core_.settings.remembered_trainers * (leads ? 1 : 2);
  return needs;
}

v1::TeamChange Liveness::Propose(absl::Span<const uint64_t> overdue, const TrainerIds& unfinished) {
  const MutexLock lock(core_.mu);
  const absl::Time now = Now();
  // They may have been waiting for a shard that has only just come back.
  if (now - forgiven_ < absl::Seconds(1)) overdue = {};
  JobState& state = core_.state;
  v1::TeamChange change = ProposeTeamChange(state.catalog(), state.trainers(),
                                            {overdue.begin(), overdue.end()}, unfinished, now);
  ChooseForgotten(state.catalog(), state.trainers(), core_.settings.remembered_trainers, change);
  return change;
}

void Liveness::Describe(v1::ShardStatus& status) {
  const MutexLock lock(core_.mu);
  const absl::Time now = Now();
  absl::flat_hash_map<uint64_t, v1::TrainerStatus> seated;
  std::map<std::string, v1::Wait> waits;
  for (const auto& [generation, entry] : core_.state.catalog().with_teams()) {
    Team& team = *entry->team;
    for (const auto& [id, participant] : team.participants()) {
      v1::TrainerStatus& trainer = seated[id];
      trainer.set_state(static_cast<v1::TrainerStatus::State>(
          v1::TrainerStatus::JOINING + static_cast<int>(participant.role())));
      trainer.set_lag(std::max(trainer.lag(), team.LagOf(participant)));
    }
    if (team.joining() == 0 && team.Blockers().empty()) continue;
    v1::Wait& wait = waits[DescribeWait(team, core_.state.trainers())];
    if (wait.tensor().empty() || entry->name() < wait.tensor()) wait.set_tensor(entry->name());
    wait.set_tensors(wait.tensors() + 1);
    wait.set_seconds(std::max(wait.seconds(), absl::ToDoubleSeconds(team.Waited(now))));
  }
  for (auto& [whom, wait] : waits) {
    wait.set_waiting_for(whom);
    *status.add_waits() = std::move(wait);
  }
  for (const auto& [id, trainer] : core_.state.trainers()) {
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
