#include "server/job/team.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"

namespace paramd {
namespace {

using Participant = Team::Participant;
using Terms = v1::TeamState::Contribution;

bool IsMember(const Participant& participant) { return participant.role() == Participant::MEMBER; }
uint64_t WholePushes(const Participant& participant) {
  return participant.clock() - (participant.pushing() ? 1 : 0);
}
bool IsWhole(const Contribution& contribution) { return contribution.terms.whole(); }

}  // namespace

bool Team::Begin(const Terms& terms, uint32_t trainers, StepCounters& counters) {
  const auto [place, added] = participants_.try_emplace(terms.trainer());
  Participant& participant = place->second;
  if (added || participant.role() == Participant::PAUSED) {
    participant.Clear();
    participant.set_trainer(terms.trainer());
    participant.set_trainers(trainers);
    participant.set_returning(!added);
    ++joining_;
  }
  if (!is_sync()) {
    participant.set_clock(participant.clock() + 1);
    participant.set_pushing(true);
    return true;
  }
  if (participant.late()) {
    participant.set_late(false);
    return false;
  }
  Contribution& contribution = open_[terms.trainer()];
  if (IsMember(participant) && !contribution.terms.admitted()) --members_to_come_;
  contribution = {terms};
  contribution.terms.set_admitted(IsMember(participant));
  if (IsMember(participant) && members_to_come_ == 0) Seal(counters);
  return true;
}

Contribution* Team::Find(PushId push) {
  if (const auto open = open_.find(push.trainer);
      open != open_.end() && open->second.push() == push)
    return &open->second;
  for (const std::shared_ptr<Round>& round : sealed_) {
    const auto found = std::ranges::find(round->contributions, push, &Contribution::push);
    if (found != round->contributions.end()) return &*found;
  }
  return nullptr;
}

Contribution* Team::Unfinished(PushId push) {
  Contribution* contribution = Find(push);
  return contribution == nullptr || IsWhole(*contribution) ? nullptr : contribution;
}

void Team::Finish(PushId push) {
  if (Contribution* contribution = Unfinished(push)) contribution->terms.set_whole(true);
  const auto participant = participants_.find(push.trainer);
  if (participant == participants_.end() || !participant->second.pushing()) return;
  participant->second.set_pushing(false);
  if (participant->second.clock() == floor_ + 1) FindFloor();
}

void Team::Seal(StepCounters& counters) {
  // Probes go first, in a round of their own. Their trainers then push what the others wait for.
  const bool probes =
      std::ranges::any_of(open_ | std::views::values, [](const Contribution& contribution) {
        return contribution.terms.admitted() && contribution.terms.probe();
      });
  auto round = std::make_shared<Round>();
  for (auto next = open_.begin(); next != open_.end();) {
    const auto entry = next++;
    if (entry->second.terms.admitted() && entry->second.terms.probe() == probes)
      round->contributions.push_back(std::move(open_.extract(entry).mapped()));
  }
  std::ranges::stable_sort(round->contributions, {}, [](const Contribution& contribution) {
    return contribution.terms.has_rank() ? contribution.terms.rank() : UINT32_MAX;
  });
  uint64_t samples = 0;
  std::optional<double> lr;
  bool steps = false;
  for (const auto& [terms, gradients] : round->contributions) {
    samples += terms.samples();
    if (!lr && terms.has_lr()) lr = terms.lr();
    // The record of a push that may yet be abandoned waits for JobState::KeepRecord.
    if (terms.has_record() && terms.whole()) counters.records[terms.rank()] = terms.record();
    steps |= !terms.absent();
  }
  round->params = counters.Next(samples, lr);
  round->TakeMomentum();
  if (steps && !probes) {
    counters.CountStep(samples);
    counters.BeginVersion();
  }
  if (steps || probes) sealed_.push_back(std::move(round));
  ForgetWait();
  Recount();
  // The trainers of the probes may all have gone.
  if (probes && members_to_come_ == 0) Seal(counters);
}

std::shared_ptr<const Round> Team::TakeReady() {
  if (applying_ || sealed_.empty() || !std::ranges::all_of(sealed_.front()->contributions, IsWhole))
    return nullptr;
  applying_ = true;
  return sealed_.front();
}

void Team::Applied(StepCounters& counters) {
  applying_ = false;
  if (!sealed_.front()->is_probe()) counters.SettleVersion();
  sealed_.pop_front();
  ForgetWait();
  Recount();
}

void Team::Admit(std::vector<uint64_t>& discarded) {
  absl::flat_hash_set<uint32_t> ranks;
  for (auto& [trainer, participant] : participants_) {
    if (participant.role() != Participant::JOINING) continue;
    participant.set_role(Participant::MEMBER);
    // Its first push counts as the slowest member's next.
    participant.set_clock(is_sync() ? 0 : slowest_ + 1);
    const auto contribution = open_.find(trainer);
    if (contribution != open_.end() && contribution->second.terms.has_rank())
      ranks.insert(contribution->second.terms.rank());
  }
  // A trainer that has started again takes the place of the one that had its rank.
  std::erase_if(open_, [&](const auto& entry) {
    const Terms& terms = entry.second.terms;
    const bool replaced = !participants_.contains(terms.trainer()) && terms.has_rank() &&
                          ranks.contains(terms.rank());
    if (replaced && !terms.orphan()) discarded.push_back(terms.trainer());
    return replaced;
  });
  for (auto& [trainer, contribution] : open_) contribution.terms.set_admitted(true);
}

// A client ends a push on one shard only once all shards have its data. So the gradient of a
// trainer that leaves counts if any shard has it whole. If none has, then none has applied the
// round.
void Team::EndSealedContributions(const Change& change, std::vector<uint64_t>& discarded) {
  for (const std::shared_ptr<Round>& round : sealed_) {
    for (auto contribution = round->contributions.begin();
         contribution != round->contributions.end();) {
      const uint64_t trainer = contribution->terms.trainer();
      const bool ends = !IsWhole(*contribution) && change.Removes(trainer);
      if (ends && change.abandoned.contains(trainer) && !round->is_probe()) {
        discarded.push_back(trainer);
        round->params.samples -= contribution->terms.samples();
        contribution = round->contributions.erase(contribution);
        round->TakeMomentum();
        continue;
      }
      if (ends) contribution->terms.set_whole(true);
      ++contribution;
    }
  }
}

// Every shard runs this at the same cut, with the same participants and contributions. Only the
// data can differ, so all that depends on it comes from the change, as `unfinished` and
// `abandoned`.
std::vector<uint64_t> Team::Apply(const Change& change, StepCounters& counters) {
  std::vector<uint64_t> discarded;
  // The open round keeps the gradient of a trainer that leaves only if that is whole and counted.
  // A round that closes short goes on without the gradients that are not whole.
  std::erase_if(open_, [&](const auto& entry) {
    const Terms& terms = entry.second.terms;
    const bool unfinished = change.unfinished.contains(terms.trainer());
    const bool goes = !terms.orphan() && (change.Removes(terms.trainer())
                                              ? unfinished || !terms.admitted()
                                              : change.close && unfinished && terms.admitted());
    if (goes) discarded.push_back(terms.trainer());
    return goes;
  });
  EndSealedContributions(change, discarded);
  // Those who stay get their full time again, since they may have been waiting for one who goes.
  const auto was_member = [&](const auto& entry) {
    return IsMember(entry.second) && change.Removes(entry.first);
  };
  if (change.admit || std::ranges::any_of(participants_, was_member)) ForgetWait();
  std::erase_if(participants_,
                [&](const auto& entry) { return change.gone.contains(entry.first); });
  for (auto& [trainer, participant] : participants_) {
    if (change.paused.contains(trainer)) participant.set_role(Participant::PAUSED);
    // A quorum has closed the round without this member, whose gradient for it is still to come.
    if (change.close && mode_.quorum() > 0 && IsMember(participant) && !open_.contains(trainer) &&
        std::ranges::count(discarded, trainer) == 0) {
      participant.set_late(true);
    }
  }
  Recount();
  if (change.admit) Admit(discarded);
  Recount();
  if (!is_sync()) return discarded;
  // With no member left, no trainer waits for the open round, and none has been told that its
  // gradient counts. Those that start again send theirs anew.
  if (std::ranges::none_of(participants_ | std::views::values, IsMember)) {
    std::erase_if(open_, [&](const auto& entry) {
      if (entry.second.terms.admitted()) discarded.push_back(entry.first);
      return entry.second.terms.admitted();
    });
  }
  // The round may have waited only for a member that has gone.
  const auto admitted = [](const auto& entry) { return entry.second.terms.admitted(); };
  if ((change.close || members_to_come_ == 0) && std::ranges::any_of(open_, admitted))
    Seal(counters);
  return discarded;
}

void Team::FindFloor() {
  std::optional<uint64_t> floor;
  std::optional<uint64_t> slowest;
  for (const Participant& participant :
       participants_ | std::views::values | std::views::filter(IsMember)) {
    floor = std::min(floor.value_or(UINT64_MAX), WholePushes(participant));
    slowest = std::min(slowest.value_or(UINT64_MAX), participant.clock());
  }
  slowest_ = slowest.value_or(0);
  if (std::exchange(floor_, floor.value_or(0)) < floor_) ForgetWait();
}

void Team::Recount() {
  joining_ = members_to_come_ = 0;
  for (const auto& [trainer, participant] : participants_) {
    joining_ += participant.role() == Participant::JOINING ? 1 : 0;
    members_to_come_ += IsMember(participant) && !open_.contains(trainer) ? 1 : 0;
  }
  in_sealed_.clear();
  for (const std::shared_ptr<Round>& round : sealed_) {
    for (const Contribution& contribution : round->contributions)
      in_sealed_.insert(contribution.terms.trainer());
  }
  FindFloor();
}

bool Team::HasMember(uint64_t trainer) const {
  const auto participant = participants_.find(trainer);
  return participant != participants_.end() && IsMember(participant->second);
}

bool Team::InOpenRound(PushId push) const {
  const auto contribution = open_.find(push.trainer);
  return contribution != open_.end() && contribution->second.push() == push;
}

bool Team::has_contributions() const {
  // Nobody waits for an orphan.
  return has_sealed() ||
         !std::ranges::all_of(open_ | std::views::values, [](const Contribution& contribution) {
           return contribution.terms.orphan();
         });
}

bool Team::Holds(uint64_t trainer) const {
  if (is_sync()) {
    const auto contribution = open_.find(trainer);
    return in_sealed_.contains(trainer) ||
           (contribution != open_.end() && !contribution->second.terms.orphan());
  }
  const auto participant = participants_.find(trainer);
  if (participant == participants_.end() || !IsMember(participant->second))
    return participant != participants_.end() && participant->second.role() == Participant::JOINING;
  return WholePushes(participant->second) - floor_ > mode_.staleness();
}

std::vector<uint64_t> Team::Blockers() const {
  std::vector<uint64_t> blockers;
  if (!sealed_.empty()) {
    for (const Contribution& contribution : sealed_.front()->contributions) {
      if (!IsWhole(contribution)) blockers.push_back(contribution.terms.trainer());
    }
    return blockers;
  }
  bool waits = false;
  for (const auto& [trainer, participant] : participants_) {
    if (!IsMember(participant)) continue;
    waits |= Holds(trainer);
    if (is_sync() ? !open_.contains(trainer) : WholePushes(participant) == floor_)
      blockers.push_back(trainer);
  }
  return waits ? blockers : std::vector<uint64_t>();
}

uint64_t Team::LagOf(const Participant& participant) const {
  if (!IsMember(participant)) return 0;
  if (is_sync()) return !open_.empty() && !open_.contains(participant.trainer()) ? 1 : 0;
  uint64_t fastest = 0;
  for (const Participant& other : participants_ | std::views::values | std::views::filter(IsMember))
    fastest = std::max(fastest, other.clock());
  return fastest - participant.clock();
}

size_t Team::Missing() const {
  if (joining_ < participants_.size()) return 0;
  size_t wanted = mode_.trainers();
  for (const auto& [trainer, participant] : participants_) {
    if (participant.returning()) return 0;
    if (mode_.trainers() == 0) wanted = std::max<size_t>(wanted, participant.trainers());
  }
  return wanted - std::min(wanted, joining_);
}

bool Team::HasQuorum(const TrainerIds& unfinished) const {
  if (mode_.quorum() == 0) return false;
  return std::cmp_greater_equal(std::ranges::count_if(open_,
                                                      [&](const auto& entry) {
                                                        return entry.second.terms.admitted() &&
                                                               IsWhole(entry.second) &&
                                                               !unfinished.contains(entry.first);
                                                      }),
                                mode_.quorum());
}

absl::Duration Team::Waited(absl::Time now) {
  const bool waits = joining_ > 0 || !Blockers().empty();
  waiting_since_ = waits ? std::min(waiting_since_, now) : absl::InfiniteFuture();
  return waits ? now - waiting_since_ : absl::ZeroDuration();
}

}  // namespace paramd
