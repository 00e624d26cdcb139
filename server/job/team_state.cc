// How a team is saved, loaded, and brought in line after a crash or a resize.

#include "server/job/team.h"

#include <ranges>

namespace paramd {
namespace {

using Terms = v1::TeamState::Contribution;

void SaveContribution(const Contribution& contribution, Terms& terms,
                      std::vector<BufferedGradient::Ptr>* gradients) {
  terms = contribution.terms;
  if (gradients != nullptr)
    gradients->insert(gradients->end(), contribution.gradients.begin(),
                      contribution.gradients.end());
}

}  // namespace

void Team::Save(v1::TeamState& state, std::vector<BufferedGradient::Ptr>* gradients) const {
  for (const auto& [trainer, participant] : participants_) *state.add_participants() = participant;
  for (const auto& [trainer, contribution] : open_)
    SaveContribution(contribution, *state.add_contributions(), gradients);
  for (const std::shared_ptr<Round>& round : sealed_) {
    v1::TeamState::Round& saved = *state.add_sealed();
    saved.set_step(round->params.step);
    saved.set_samples_before(round->params.samples_before);
    if (round->params.lr) saved.set_lr(*round->params.lr);
    for (const Contribution& contribution : round->contributions)
      SaveContribution(contribution, *saved.add_contributions(), gradients);
  }
}

void Team::Merge(const v1::TeamState& state) {
  for (const Participant& participant : state.participants())
    participants_.try_emplace(participant.trainer(), participant);
  for (const Terms& terms : state.contributions()) open_.try_emplace(terms.trainer(), terms);
  for (const v1::TeamState::Round& saved : state.sealed()) {
    // A round of probes comes before the round that has the same step.
    const std::pair key(saved.step(),
                        saved.contributions().empty() || !saved.contributions(0).probe());
    const auto key_of = [](const auto& round) {
      return std::pair(round->params.step, !round->is_probe());
    };
    const auto place = std::ranges::lower_bound(sealed_, key, {}, key_of);
    if (place != sealed_.end() && key_of(*place) == key) continue;
    Round& round = **sealed_.insert(place, std::make_shared<Round>());
    round.params = {.step = saved.step(), .samples_before = saved.samples_before(), .samples = 0};
    if (saved.has_lr()) round.params.lr = saved.lr();
    for (const Terms& terms : saved.contributions()) {
      round.contributions.push_back({terms});
      round.params.samples += terms.samples();
    }
    round.TakeMomentum();
  }
  Recount();
}

void Team::Attach(BufferedGradient::Ptr gradient) {
  if (Contribution* contribution = Find(gradient->push()))
    contribution->gradients.push_back(std::move(gradient));
}

void Team::KeepOnly(const Tensor& tensor, const SlotSet& slots) {
  const Layout& layout = tensor.spec().layout;
  const auto filter = [&](Contribution& contribution) {
    for (BufferedGradient::Ptr& gradient : std::exchange(contribution.gradients, {})) {
      if (layout.is_table()) {
        // The buffered gradient makes way first, so that the two are not both in memory.
        const std::vector page(gradient->page().begin(), gradient->page().end());
        gradient = nullptr;
        BufferedGradient::Unpack(tensor, slots, 0, page, contribution.gradients).IgnoreError();
      } else if (slots[BlockSlot(layout.name_hash, gradient->block())]) {
        contribution.gradients.push_back(std::move(gradient));
      }
    }
  };
  std::ranges::for_each(open_ | std::views::values, filter);
  for (const std::shared_ptr<Round>& round : sealed_)
    std::ranges::for_each(round->contributions, filter);
}

void Team::Orphan(bool keeps_contributions, StepCounters& counters) {
  participants_.clear();
  std::erase_if(
      open_, [&](const auto& entry) { return !keeps_contributions || entry.second.terms.probe(); });
  for (auto& [trainer, contribution] : open_) {
    contribution.terms.set_orphan(true);
    contribution.terms.set_admitted(false);
    contribution.terms.set_whole(true);
  }
  for (const std::shared_ptr<Round>& round : sealed_) {
    for (auto& [terms, gradients] : round->contributions) {
      if (terms.has_record() && !terms.whole()) counters.records[terms.rank()] = terms.record();
      terms.set_whole(true);
    }
  }
  counters.unsettled = std::ranges::count(sealed_, false, &Round::is_probe);
  Recount();
}

void Team::Conform(const v1::TeamState& state, StepCounters& counters) {
  Orphan(/*keeps_contributions=*/false, counters);
  for (const Participant& participant : state.participants())
    (participants_[participant.trainer()] = participant).set_pushing(false);
  for (const Terms& terms : state.contributions())
    (open_[terms.trainer()].terms = terms).set_whole(true);
  Recount();
}

}  // namespace paramd
