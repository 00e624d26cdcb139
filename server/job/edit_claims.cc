#include "server/job/edit_claims.h"

#include "absl/strings/str_cat.h"

namespace paramd {
namespace {

// Whether the trainer may still be reading the weights of its last round.
bool IsReading(uint64_t id, const Trainer& trainer, const Team& team) {
  return team.HasMember(id) && !team.Holds(id) && !trainer.teams.empty() &&
         trainer.finished < trainer.begun;
}

// Whether it has yet to finish the assignment that follows its claim.
bool IsAssigning(const Trainer& trainer) {
  return trainer.finished <= trainer.edits.after && trainer.begun <= trainer.edits.after + 1;
}

// Returns the generations that go to `self`, or nothing if it has to wait for another trainer
// first.
std::optional<std::vector<uint64_t>> Arbitrate(const Trainers& trainers, const Team& team,
                                               uint64_t self) {
  const EditClaim& own = trainers.at(self).edits;
  std::vector<const Trainer*> rivals;
  for (const auto& [id, participant] : team.participants()) {
    const auto other = trainers.find(id);
    if (id == self || other == trainers.end()) continue;
    if (IsReading(id, other->second, team)) return std::nullopt;
    if (other->second.edits.occasion == own.occasion) rivals.push_back(&other->second);
  }
  std::ranges::sort(rivals, {}, [](const Trainer* rival) { return rival->edits.rank; });
  std::vector<uint64_t> granted;
  for (const uint64_t generation : own.wanted) {
    bool wins = true;
    for (const Trainer* rival : rivals) {
      const bool comes_first = wins && rival->edits.rank < own.rank &&
                               std::ranges::binary_search(rival->edits.wanted, generation);
      // A higher rank may have been granted it before this claim came. Its values must land first.
      if ((comes_first || std::ranges::binary_search(rival->edits.granted, generation)) &&
          IsAssigning(*rival))
        return std::nullopt;
      wins &= !comes_first;
    }
    if (wins) granted.push_back(generation);
  }
  return granted;
}

}  // namespace

absl::Status ClaimEdits(JobCore& core, const v1::ClaimEditsRequest& request, absl::Time deadline,
                        v1::ClaimEditsResponse& response) {
  if (request.generations_size() > kMaxTensors)
    return absl::InvalidArgumentError(
        absl::StrCat("a claim names ", kMaxTensors, " tensors at most"));
  const MutexLock lock(core.mu);
  JobState& state = core.state;
  Trainers& trainers = state.trainers();
  // Null unless the trainer is a member.
  const auto find_team = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> const Team* {
    const Team* team = state.FindTeam(request.round_of());
    return team != nullptr && team->HasMember(request.trainer()) &&
                   trainers.contains(request.trainer())
               ? team
               : nullptr;
  };
  if (find_team() == nullptr) return absl::OkStatus();
  std::vector<uint64_t> wanted(request.generations().begin(), request.generations().end());
  std::ranges::sort(wanted);
  Trainer& trainer = trainers[request.trainer()];
  trainer.finished = std::max(trainer.finished, request.finished());
  trainer.edits = {request.occasion(), request.rank(), request.finished(), std::move(wanted)};

  const auto is_decided = [&] {
    const Team* team = find_team();
    return team == nullptr || Arbitrate(trainers, *team, request.trainer()).has_value();
  };
  if (!core.gate.Await(is_decided, deadline).ok())
    return absl::UnavailableError("an edit waits for other trainers to read or assign the weights");
  const Team* team = find_team();
  if (team == nullptr) return absl::OkStatus();
  std::vector<uint64_t> granted =
      Arbitrate(trainers, *team, request.trainer()).value_or(std::vector<uint64_t>());
  response.set_member(true);
  response.mutable_granted()->Assign(granted.begin(), granted.end());
  trainers[request.trainer()].edits.granted = std::move(granted);
  return absl::OkStatus();
}

}  // namespace paramd
