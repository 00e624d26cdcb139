#include "server/job/team_policy.h"

#include <algorithm>
#include <map>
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

absl::Time Heard(const Trainers& trainers, uint64_t id) {
  const auto trainer = trainers.find(id);
  return trainer == trainers.end() ? absl::InfinitePast() : trainer->second.heard;
}

// When one rank dies, a launcher such as torchrun kills the others a moment later. To drop the
// first alone would step the round without it, and the ranks would resume at different steps. So if
// all members have fallen silent, they are dropped together, once the last one's time is up.
bool IsFallingSilent(const Team& team, const Trainers& trainers, absl::Time now) {
  absl::Time last_heard = absl::InfinitePast();
  for (const auto& [id, participant] : team.participants()) {
    if (participant.role() == Team::Participant::MEMBER)
      last_heard = std::max(last_heard, Heard(trainers, id));
  }
  const absl::Duration dead = absl::Seconds(team.mode().dead_seconds());
  return team.is_sync() && now - last_heard > dead / 2 && now - last_heard <= dead;
}

// Whether the joining trainers may be those of a restart, and their predecessors are still members.
// To let them in would count a rank twice, or step before the other new ones have come.
bool AwaitsPredecessors(const Team& team, const Trainers& trainers, const TrainerIds& gone) {
  std::map<uint32_t, absl::Time> arrivals;
  for (const auto& [id, participant] : team.participants()) {
    const auto trainer = trainers.find(id);
    if (participant.role() == Team::Participant::JOINING && trainer != trainers.end() &&
        trainer->second.rank)
      arrivals[*trainer->second.rank] = trainer->second.began;
  }
  bool any_goes = false;
  bool any_stays = false;
  for (const auto& [id, participant] : team.participants()) {
    if (participant.role() != Team::Participant::MEMBER) continue;
    (gone.contains(id) ? any_goes : any_stays) = true;
    const auto member = trainers.find(id);
    if (gone.contains(id) || member == trainers.end() || !member->second.rank) continue;
    // A member that is alive shows that with its next heartbeat.
    const auto arrival = arrivals.find(*member->second.rank);
    if (arrival != arrivals.end() && member->second.heard < arrival->second) return true;
  }
  // The next team change then waits for all of the new ones, as for a first round.
  return any_goes && !any_stays;
}

}  // namespace

void ChooseForgotten(const Catalog& catalog, const Trainers& trainers, size_t most,
                     v1::TeamChange& team_change) {
  if (trainers.size() <= most) return;
  TrainerIds seated;
  for (const auto& [generation, entry] : catalog.with_teams()) {
    for (const auto& [id, participant] : entry->team->participants()) seated.insert(id);
  }
  std::vector<std::tuple<bool, absl::Time, uint64_t>> order;
  for (const auto& [id, trainer] : trainers) {
    if (!seated.contains(id))
      order.emplace_back(trainer.wish != v1::HeartbeatRequest::LEAVE, trainer.heard, id);
  }
  std::ranges::sort(order);
  order.resize(std::min(order.size(), trainers.size() - (most * 3 / 4)));
  for (const auto& [stays, heard, id] : order) team_change.add_forget(id);
}

v1::TeamChange ProposeTeamChange(const Catalog& catalog, const Trainers& trainers, TrainerIds gone,
                                 const TrainerIds& unfinished, absl::Time now) {
  v1::TeamChange team_change;
  TrainerIds paused;
  std::vector<Wait> waits;
  for (const auto& [generation, entry] : catalog.with_teams()) {
    const Team& team = *entry->team;
    const absl::Time alive_since = IsFallingSilent(team, trainers, now)
                                       ? absl::InfinitePast()
                                       : now - absl::Seconds(team.mode().dead_seconds());
    for (const auto& [id, participant] : team.participants()) {
      const auto trainer = trainers.find(id);
      if (trainer == trainers.end() || trainer->second.heard < alive_since ||
          trainer->second.wish == v1::HeartbeatRequest::LEAVE) {
        gone.insert(id);
      } else if (trainer->second.wish == v1::HeartbeatRequest::PAUSE &&
                 participant.role() != Team::Participant::PAUSED) {
        paused.insert(id);
      }
    }
  }
  for (const auto& [generation, entry] : catalog.with_teams()) {
    Team& team = *entry->team;
    const absl::Duration waited = team.Waited(now);
    if (team.joining() > 0 && !(team.is_sync() && AwaitsPredecessors(team, trainers, gone)) &&
        (team.Missing() == 0 || waited > absl::Seconds(team.mode().gather_seconds())))
      team_change.add_admit(generation);
    if (team.HasQuorum(unfinished)) team_change.add_close(generation);
    if (waited < kDeadlockSuspicion || team.has_sealed()) continue;
    Wait& wait = waits.emplace_back(entry, waited, team.Blockers());
    for (const auto& [id, participant] : team.participants()) {
      if (team.Holds(id)) wait.held.push_back(id);
    }
  }
  team_change.mutable_gone()->Assign(gone.begin(), gone.end());
  team_change.mutable_paused()->Assign(paused.begin(), paused.end());
  if (team_change.ByteSizeLong() == 0) {
    const Entry* deadlocked = FindDeadlock(std::move(waits));
    if (deadlocked == nullptr) return team_change;
    team_change.add_close(deadlocked->generation);
  }
  team_change.mutable_unfinished()->Assign(unfinished.begin(), unfinished.end());
  return team_change;
}

}  // namespace paramd
