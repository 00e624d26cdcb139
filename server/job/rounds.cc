#include "server/job/rounds.h"

#include <ranges>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/messages.h"

namespace paramd {

// NOLINTNEXTLINE(*-value-param): the caller's list can change while the mutex is released.
void Rounds::StepReady(std::vector<uint64_t> generations) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  struct Work {
    uint64_t generation;
    std::shared_ptr<Tensor> tensor;
    std::shared_ptr<const Round> round;
    Round::Result result;
  };
  // Another round can become whole while one is applied, and its thread leaves it to this one.
  while (true) {
    std::vector<Work> ready;
    for (const uint64_t generation : generations) {
      const Entry* entry = core_.state.catalog().Find(generation);
      if (entry == nullptr || entry->team == nullptr) continue;
      if (auto round = entry->team->TakeReady())
        ready.push_back({generation, entry->tensor, std::move(round)});
    }
    if (ready.empty()) return;
    core_.gate.Enter();
    core_.mu.unlock();
    for (Work& work : ready)
      work.result = work.round->Apply(work.generation, *work.tensor, core_.log);
    core_.mu.lock();
    core_.gate.Leave();
    for (const Work& work : ready)
      core_.state.Apply(RoundStepped{work.generation, *work.round, work.result});
  }
}

void Rounds::StepAll() {
  const ChangeLog::Transaction transaction(core_.log);
  const MutexLock lock(core_.mu);
  const auto generations = std::views::keys(core_.state.catalog().with_teams());
  if (!core_.gate.is(Gate::State::kStopped)) StepReady({generations.begin(), generations.end()});
}

bool Rounds::Holds(uint64_t trainer) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const Trainer* found = core_.state.FindTrainer(trainer);
  if (found == nullptr || found->is_open()) return false;
  // Only a round can lose a gradient to the next.
  return std::ranges::any_of(found->teams, [&](uint64_t generation) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const Team* team = core_.state.FindTeam(generation);
    return team != nullptr && team->is_sync() && team->Holds(trainer);
  });
}

absl::Status Rounds::AwaitTeams(uint64_t trainer, const WaitLimit& limit,
                                absl::FunctionRef<void()> before_wait,
                                v1::Values& reply) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  for (const uint64_t generation : std::vector(core_.state.trainers()[trainer].teams)) {
    const auto is_held = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      const Team* team = core_.state.FindTeam(generation);
      return team != nullptr && team->Holds(trainer);
    };
    if (is_held()) before_wait();
    const absl::Status status = core_.gate.Await(
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          return !core_.gate.is(Gate::State::kClosed) && !is_held();
        },
        limit.until());
    if (status.ok()) continue;
    if (core_.gate.is(Gate::State::kStopped)) return status;
    if (!is_held()) return limit.RunOut(std::string(status.message()), reply);
    const Entry& entry = *core_.state.catalog().Find(generation);
    return limit.RunOut(absl::StrCat(Quoted(entry.name()), " waits for ",
                                     DescribeWait(*entry.team, core_.state.trainers())),
                        reply);
  }
  return absl::OkStatus();
}

std::string DescribeWait(const Team& team, const Trainers& trainers) {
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
    const auto trainer = trainers.find(id);
    absl::StrAppend(&text, text.empty() ? "" : ", ",
                    (trainer == trainers.end() ? Trainer() : trainer->second).Label(id));
  }
  if (blockers.size() > kMostNamed)
    absl::StrAppend(&text, " and ", blockers.size() - kMostNamed, " more");
  return text;
}

}  // namespace paramd
