#include "server/training/team.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <tuple>
#include <utility>

namespace paramd {
namespace {

using Seat = Team::Seat;
using Terms = v1::TeamState::Offer;

bool IsMember(const Seat& seat) { return seat.role() == Seat::MEMBER; }
uint64_t WholePushes(const Seat& seat) { return seat.clock() - (seat.pushing() ? 1 : 0); }
bool IsWhole(const Offer& offer) { return offer.terms.whole(); }

// As with the rate, the lowest rank's counts.
std::optional<double> MomentumOf(const std::vector<Offer>& offers) {
  for (const Offer& offer : offers) {
    if (offer.terms.has_momentum()) return offer.terms.momentum();
  }
  return std::nullopt;
}

void SaveOffer(const Offer& offer, Terms& terms, std::vector<Parcel::Ptr>* parcels) {
  terms = offer.terms;
  if (parcels != nullptr)
    parcels->insert(parcels->end(), offer.parcels.begin(), offer.parcels.end());
}

}  // namespace

bool Team::Begin(const Terms& terms, uint32_t trainers, Tally& tally) {
  const auto [place, added] = seats_.try_emplace(terms.trainer());
  Seat& seat = place->second;
  if (added || seat.role() == Seat::PAUSED) {
    seat.Clear();
    seat.set_trainer(terms.trainer());
    seat.set_trainers(trainers);
    seat.set_returning(!added);
    ++joining_;
  }
  if (!is_sync()) {
    seat.set_clock(seat.clock() + 1);
    seat.set_pushing(true);
    return true;
  }
  if (seat.late()) {
    seat.set_late(false);
    return false;
  }
  Offer& offer = open_[terms.trainer()];
  if (IsMember(seat) && !offer.terms.admitted()) --members_to_come_;
  offer = {terms};
  offer.terms.set_admitted(IsMember(seat));
  if (IsMember(seat) && members_to_come_ == 0) Seal(tally);
  return true;
}

Offer* Team::Find(PushId push) {
  if (const auto open = open_.find(push.trainer);
      open != open_.end() && open->second.push() == push)
    return &open->second;
  for (const std::shared_ptr<Round>& round : sealed_) {
    const auto found = std::ranges::find(round->offers, push, &Offer::push);
    if (found != round->offers.end()) return &*found;
  }
  return nullptr;
}

Offer* Team::Unfinished(PushId push) {
  Offer* offer = Find(push);
  return offer == nullptr || IsWhole(*offer) ? nullptr : offer;
}

void Team::Finish(PushId push) {
  if (Offer* offer = Unfinished(push)) offer->terms.set_whole(true);
  const auto seat = seats_.find(push.trainer);
  if (seat == seats_.end() || !seat->second.pushing()) return;
  seat->second.set_pushing(false);
  if (seat->second.clock() == floor_ + 1) FindFloor();
}

void Team::Seal(Tally& tally) {
  // Probes go first, in a round of their own. Their trainers then push what the others wait for.
  const bool probes = std::ranges::any_of(open_ | std::views::values, [](const Offer& offer) {
    return offer.terms.admitted() && offer.terms.probe();
  });
  auto round = std::make_shared<Round>();
  for (auto next = open_.begin(); next != open_.end();) {
    const auto entry = next++;
    if (entry->second.terms.admitted() && entry->second.terms.probe() == probes)
      round->offers.push_back(std::move(open_.extract(entry).mapped()));
  }
  std::ranges::stable_sort(round->offers, {}, [](const Offer& offer) {
    return offer.terms.has_rank() ? offer.terms.rank() : UINT32_MAX;
  });
  uint64_t samples = 0;
  std::optional<double> lr;
  bool steps = false;
  for (const auto& [terms, parcels] : round->offers) {
    samples += terms.samples();
    if (!lr && terms.has_lr()) lr = terms.lr();
    // The record of a push that may yet be abandoned waits for Job::KeepRecord.
    if (terms.has_record() && terms.whole()) tally.records[terms.rank()] = terms.record();
    steps |= !terms.absent();
  }
  round->ticket = tally.Next(samples, lr);
  round->ticket.momentum = MomentumOf(round->offers);
  if (steps && !probes) {
    tally.CountStep(samples);
    tally.BeginVersion();
  }
  if (steps || probes) sealed_.push_back(std::move(round));
  ForgetWait();
  Recount();
  // The trainers of the probes may all have gone.
  if (probes && members_to_come_ == 0) Seal(tally);
}

std::shared_ptr<const Round> Team::TakeReady() {
  if (applying_ || sealed_.empty() || !std::ranges::all_of(sealed_.front()->offers, IsWhole))
    return nullptr;
  applying_ = true;
  return sealed_.front();
}

void Team::Applied(Tally& tally) {
  applying_ = false;
  if (!sealed_.front()->is_probe()) tally.SettleVersion();
  sealed_.pop_front();
  ForgetWait();
  Recount();
}

void Team::Admit(std::vector<uint64_t>& discarded) {
  absl::flat_hash_set<uint32_t> ranks;
  for (auto& [trainer, seat] : seats_) {
    if (seat.role() != Seat::JOINING) continue;
    seat.set_role(Seat::MEMBER);
    // Its first push counts as the slowest member's next.
    seat.set_clock(is_sync() ? 0 : slowest_ + 1);
    const auto offer = open_.find(trainer);
    if (offer != open_.end() && offer->second.terms.has_rank())
      ranks.insert(offer->second.terms.rank());
  }
  // A trainer that has started again takes the place of the one that had its rank.
  std::erase_if(open_, [&](const auto& entry) {
    const Terms& terms = entry.second.terms;
    const bool replaced =
        !seats_.contains(terms.trainer()) && terms.has_rank() && ranks.contains(terms.rank());
    if (replaced && !terms.orphan()) discarded.push_back(terms.trainer());
    return replaced;
  });
  for (auto& [trainer, offer] : open_) offer.terms.set_admitted(true);
}

// A client ends a push on one shard only once all shards have its data. So the gradient of a
// trainer that leaves counts if any shard has it whole. If none has, then none has applied the
// round.
void Team::EndSealedOffers(const Ruling& ruling, std::vector<uint64_t>& discarded) {
  for (const std::shared_ptr<Round>& round : sealed_) {
    for (auto offer = round->offers.begin(); offer != round->offers.end();) {
      const uint64_t trainer = offer->terms.trainer();
      const bool ends = !IsWhole(*offer) && ruling.Removes(trainer);
      if (ends && ruling.abandoned.contains(trainer) && !round->is_probe()) {
        discarded.push_back(trainer);
        round->ticket.samples -= offer->terms.samples();
        offer = round->offers.erase(offer);
        round->ticket.momentum = MomentumOf(round->offers);
        continue;
      }
      if (ends) offer->terms.set_whole(true);
      ++offer;
    }
  }
}

std::vector<uint64_t> Team::Follow(const Ruling& ruling, Tally& tally) {
  std::vector<uint64_t> discarded;
  std::erase_if(open_, [&](const auto& entry) {
    const Terms& terms = entry.second.terms;
    const bool unfinished = ruling.unfinished.contains(terms.trainer());
    const bool goes = !terms.orphan() && (ruling.Removes(terms.trainer())
                                              ? unfinished || !terms.admitted()
                                              : ruling.close && unfinished && terms.admitted());
    if (goes) discarded.push_back(terms.trainer());
    return goes;
  });
  EndSealedOffers(ruling, discarded);
  const auto was_member = [&](const auto& entry) {
    return IsMember(entry.second) && ruling.Removes(entry.first);
  };
  if (ruling.admit || std::ranges::any_of(seats_, was_member)) ForgetWait();
  std::erase_if(seats_, [&](const auto& entry) { return ruling.gone.contains(entry.first); });
  for (auto& [trainer, seat] : seats_) {
    if (ruling.paused.contains(trainer)) seat.set_role(Seat::PAUSED);
    if (ruling.close && mode_.quorum() > 0 && IsMember(seat) && !open_.contains(trainer) &&
        std::ranges::count(discarded, trainer) == 0) {
      seat.set_late(true);
    }
  }
  Recount();
  if (ruling.admit) Admit(discarded);
  Recount();
  if (!is_sync()) return discarded;
  // With no member left, no trainer waits for the open round, and none has been told that its
  // gradient counts. Those that start again send theirs anew.
  if (std::ranges::none_of(seats_ | std::views::values, IsMember)) {
    std::erase_if(open_, [&](const auto& entry) {
      if (entry.second.terms.admitted()) discarded.push_back(entry.first);
      return entry.second.terms.admitted();
    });
  }
  const auto admitted = [](const auto& entry) { return entry.second.terms.admitted(); };
  if ((ruling.close || members_to_come_ == 0) && std::ranges::any_of(open_, admitted)) Seal(tally);
  return discarded;
}

void Team::FindFloor() {
  std::optional<uint64_t> floor;
  std::optional<uint64_t> slowest;
  for (const Seat& seat : seats_ | std::views::values | std::views::filter(IsMember)) {
    floor = std::min(floor.value_or(UINT64_MAX), WholePushes(seat));
    slowest = std::min(slowest.value_or(UINT64_MAX), seat.clock());
  }
  slowest_ = slowest.value_or(0);
  if (std::exchange(floor_, floor.value_or(0)) < floor_) ForgetWait();
}

void Team::Recount() {
  joining_ = members_to_come_ = 0;
  for (const auto& [trainer, seat] : seats_) {
    joining_ += seat.role() == Seat::JOINING ? 1 : 0;
    members_to_come_ += IsMember(seat) && !open_.contains(trainer) ? 1 : 0;
  }
  in_sealed_.clear();
  for (const std::shared_ptr<Round>& round : sealed_) {
    for (const Offer& offer : round->offers) in_sealed_.insert(offer.terms.trainer());
  }
  FindFloor();
}

bool Team::HasMember(uint64_t trainer) const {
  const auto seat = seats_.find(trainer);
  return seat != seats_.end() && IsMember(seat->second);
}

bool Team::InOpenRound(PushId push) const {
  const auto offer = open_.find(push.trainer);
  return offer != open_.end() && offer->second.push() == push;
}

bool Team::has_offers() const {
  // Nobody waits for an orphan.
  return has_sealed() || !std::ranges::all_of(open_ | std::views::values, [](const Offer& offer) {
           return offer.terms.orphan();
         });
}

bool Team::Holds(uint64_t trainer) const {
  if (is_sync()) {
    const auto offer = open_.find(trainer);
    return in_sealed_.contains(trainer) || (offer != open_.end() && !offer->second.terms.orphan());
  }
  const auto seat = seats_.find(trainer);
  if (seat == seats_.end() || !IsMember(seat->second))
    return seat != seats_.end() && seat->second.role() == Seat::JOINING;
  return WholePushes(seat->second) - floor_ > mode_.staleness();
}

std::vector<uint64_t> Team::Blockers() const {
  std::vector<uint64_t> blockers;
  if (!sealed_.empty()) {
    for (const Offer& offer : sealed_.front()->offers) {
      if (!IsWhole(offer)) blockers.push_back(offer.terms.trainer());
    }
    return blockers;
  }
  bool waits = false;
  for (const auto& [trainer, seat] : seats_) {
    if (!IsMember(seat)) continue;
    waits |= Holds(trainer);
    if (is_sync() ? !open_.contains(trainer) : WholePushes(seat) == floor_)
      blockers.push_back(trainer);
  }
  return waits ? blockers : std::vector<uint64_t>();
}

uint64_t Team::LagOf(const Seat& seat) const {
  if (!IsMember(seat)) return 0;
  if (is_sync()) return !open_.empty() && !open_.contains(seat.trainer()) ? 1 : 0;
  uint64_t fastest = 0;
  for (const Seat& other : seats_ | std::views::values | std::views::filter(IsMember))
    fastest = std::max(fastest, other.clock());
  return fastest - seat.clock();
}

size_t Team::Missing() const {
  if (joining_ < seats_.size()) return 0;
  size_t wanted = mode_.trainers();
  for (const auto& [trainer, seat] : seats_) {
    if (seat.returning()) return 0;
    if (mode_.trainers() == 0) wanted = std::max<size_t>(wanted, seat.trainers());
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

void Team::Save(v1::TeamState& state, std::vector<Parcel::Ptr>* parcels) const {
  for (const auto& [trainer, seat] : seats_) *state.add_seats() = seat;
  for (const auto& [trainer, offer] : open_) SaveOffer(offer, *state.add_offers(), parcels);
  for (const std::shared_ptr<Round>& round : sealed_) {
    v1::TeamState::Round& saved = *state.add_sealed();
    saved.set_step(round->ticket.step);
    saved.set_samples_before(round->ticket.samples_before);
    if (round->ticket.lr) saved.set_lr(*round->ticket.lr);
    for (const Offer& offer : round->offers) SaveOffer(offer, *saved.add_offers(), parcels);
  }
}

void Team::Merge(const v1::TeamState& state) {
  for (const Seat& seat : state.seats()) seats_.try_emplace(seat.trainer(), seat);
  for (const Terms& terms : state.offers()) open_.try_emplace(terms.trainer(), terms);
  for (const v1::TeamState::Round& saved : state.sealed()) {
    // A round of probes comes before the round that has the same step.
    const std::pair key(saved.step(), saved.offers().empty() || !saved.offers(0).probe());
    const auto key_of = [](const auto& round) {
      return std::pair(round->ticket.step, !round->is_probe());
    };
    const auto place = std::ranges::lower_bound(sealed_, key, {}, key_of);
    if (place != sealed_.end() && key_of(*place) == key) continue;
    Round& round = **sealed_.insert(place, std::make_shared<Round>());
    round.ticket = {.step = saved.step(), .samples_before = saved.samples_before(), .samples = 0};
    if (saved.has_lr()) round.ticket.lr = saved.lr();
    for (const Terms& terms : saved.offers()) {
      round.offers.push_back({terms});
      round.ticket.samples += terms.samples();
    }
    round.ticket.momentum = MomentumOf(round.offers);
  }
  Recount();
}

void Team::Attach(Parcel::Ptr parcel) {
  if (Offer* offer = Find(parcel->push())) offer->parcels.push_back(std::move(parcel));
}

void Team::KeepOnly(const Tensor& tensor, const SlotSet& slots) {
  const Layout& layout = tensor.spec().layout;
  const auto filter = [&](Offer& offer) {
    for (Parcel::Ptr& parcel : std::exchange(offer.parcels, {})) {
      if (layout.is_table()) {
        // The parcel makes way first, so that the two are not both in memory.
        const std::vector page(parcel->page().begin(), parcel->page().end());
        parcel = nullptr;
        Parcel::Unpack(tensor, slots, 0, page, offer.parcels).IgnoreError();
      } else if (slots[BlockSlot(layout.name_hash, parcel->block())]) {
        offer.parcels.push_back(std::move(parcel));
      }
    }
  };
  std::ranges::for_each(open_ | std::views::values, filter);
  for (const std::shared_ptr<Round>& round : sealed_) std::ranges::for_each(round->offers, filter);
}

void Team::Orphan(bool keeps_offers, Tally& tally) {
  seats_.clear();
  std::erase_if(open_,
                [&](const auto& entry) { return !keeps_offers || entry.second.terms.probe(); });
  for (auto& [trainer, offer] : open_) {
    offer.terms.set_orphan(true);
    offer.terms.set_admitted(false);
    offer.terms.set_whole(true);
  }
  for (const std::shared_ptr<Round>& round : sealed_) {
    for (auto& [terms, parcels] : round->offers) {
      if (terms.has_record() && !terms.whole()) tally.records[terms.rank()] = terms.record();
      terms.set_whole(true);
    }
  }
  tally.unsettled = std::ranges::count(sealed_, false, &Round::is_probe);
  Recount();
}

void Team::Conform(const v1::TeamState& state, Tally& tally) {
  Orphan(/*keeps_offers=*/false, tally);
  for (const Seat& seat : state.seats()) (seats_[seat.trainer()] = seat).set_pushing(false);
  for (const Terms& terms : state.offers()) (open_[terms.trainer()].terms = terms).set_whole(true);
  Recount();
}

}  // namespace paramd
