#include "server/training/judge.h"

#include <algorithm>
#include <tuple>
#include <vector>

namespace paramd {
namespace {

// Long enough that a healthy job seldom pays for the search.
constexpr absl::Duration kDeadlockSuspicion = absl::Milliseconds(200);

struct Wait {
  const Entry* entry;
  absl::Duration waited;
  std::vector<uint64_t> blockers;
  std::vector<uint64_t> held;
};

// Trainers that push different tensors can each wait for the other. Returns a round whose closing
// frees some of them, or null.
const Entry* FindDeadlock(std::vector<Wait> waits) {
  for (size_t before = 0; std::exchange(before, waits.size()) != waits.size();) {
    TrainerIds stuck;
    for (const Wait& wait : waits) stuck.insert(wait.held.begin(), wait.held.end());
    std::erase_if(waits, [&](const Wait& wait) {
      return std::ranges::none_of(wait.blockers,
                                  [&](uint64_t trainer) { return stuck.contains(trainer); });
    });
  }
  std::erase_if(waits, [](const Wait& wait) { return !wait.entry->team->is_sync(); });
  return waits.empty() ? nullptr : std::ranges::max_element(waits, {}, &Wait::waited)->entry;
}

}  // namespace

void ChooseForgotten(const Catalog& catalog, const Trainers& trainers, size_t most,
                     v1::Verdict& verdict) {
  if (trainers.size() <= most) return;
  TrainerIds seated;
  for (const auto& [generation, entry] : catalog.with_teams()) {
    for (const auto& [id, seat] : entry->team->seats()) seated.insert(id);
  }
  std::vector<std::tuple<bool, absl::Time, uint64_t>> order;
  for (const auto& [id, trainer] : trainers) {
    if (!seated.contains(id))
      order.emplace_back(trainer.wish != v1::HeartbeatRequest::LEAVE, trainer.heard, id);
  }
  std::ranges::sort(order);
  order.resize(std::min(order.size(), trainers.size() - (most * 3 / 4)));
  for (const auto& [stays, heard, id] : order) verdict.add_forget(id);
}

v1::Verdict JudgeTeams(const Catalog& catalog, const Trainers& trainers, TrainerIds gone,
                       const TrainerIds& unfinished, absl::Time now) {
  v1::Verdict verdict;
  TrainerIds paused;
  std::vector<Wait> waits;
  for (const auto& [generation, entry] : catalog.with_teams()) {
    Team& team = *entry->team;
    const absl::Time alive_since = now - absl::Seconds(team.mode().dead_seconds());
    for (const auto& [id, seat] : team.seats()) {
      const auto trainer = trainers.find(id);
      if (trainer == trainers.end() || trainer->second.heard < alive_since ||
          trainer->second.wish == v1::HeartbeatRequest::LEAVE) {
        gone.insert(id);
      } else if (trainer->second.wish == v1::HeartbeatRequest::PAUSE &&
                 seat.role() != Team::Seat::PAUSED) {
        paused.insert(id);
      }
    }
    const absl::Duration waited = team.Waited(now);
    if (team.joining() > 0 &&
        (team.Missing() == 0 || waited > absl::Seconds(team.mode().gather_seconds())))
      verdict.add_admit(generation);
    if (team.HasQuorum(unfinished)) verdict.add_close(generation);
    if (waited < kDeadlockSuspicion || team.has_sealed()) continue;
    Wait& wait = waits.emplace_back(entry, waited, team.Blockers());
    for (const auto& [id, seat] : team.seats()) {
      if (team.Holds(id)) wait.held.push_back(id);
    }
  }
  verdict.mutable_gone()->Assign(gone.begin(), gone.end());
  verdict.mutable_paused()->Assign(paused.begin(), paused.end());
  if (verdict.ByteSizeLong() == 0) {
    const Entry* deadlocked = FindDeadlock(std::move(waits));
    if (deadlocked == nullptr) return verdict;
    verdict.add_close(deadlocked->generation);
  }
  verdict.mutable_unfinished()->Assign(unfinished.begin(), unfinished.end());
  return verdict;
}

}  // namespace paramd
