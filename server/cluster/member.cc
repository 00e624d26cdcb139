#include "server/cluster/member.h"

#include "proto/clock.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "server/pool/placements.h"
#include "server/pool/seating.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);
// How long a primary that has restarted waits for a standby that is away, and has newer state.
constexpr absl::Duration kStandbyGrace = absl::Seconds(30);

v1::Process Self(const NodeOptions& options) {
  v1::Process self;
  self.set_address(options.pool.address);
  self.set_incarnation(RandomId());
  self.set_host(options.pool.host);
  self.set_replaces(options.pool.replaces);
  return self;
}

bool CanTakeOver(const v1::Seat& seat) { return seat.stage() != v1::Seat::SEEDING; }

}  // namespace

Member::Member(const NodeOptions& options, FileSystem& fs, Network& network, Registry& registry,
               uint64_t cluster)
    : options_(options),
      fs_(fs),
      network_(network),
      pool_(registry, Self(options), cluster, [this] { doorbell_.Ring(); }) {}

Member::~Member() {
  ended_ = true;
  doorbell_.Ring();
  thread_ = {};
  EndTenure();
}

std::shared_ptr<Tenure> Member::tenure() const {
  const absl::ReaderMutexLock lock(mu_);
  return tenure_;
}

void Member::Start(std::function<void(bool)> on_health) {
  on_health_ = std::move(on_health);
  thread_ = std::jthread([this] {
    for (; !ended_; doorbell_.Await(kTick)) {
      const absl::MutexLock lock(tick_);
      Tick();
    }
  });
}

std::optional<Member::Place> Member::PlaceIn(const v1::ClusterMap& map) const {
  for (uint32_t shard = 0; const v1::Seat& seat : map.seats()) {
    const bool primary = IsSame(seat.primary(), pool_.self());
    if (primary || IsSame(seat.standby(), pool_.self())) return Place{shard, primary, seat};
    ++shard;
  }
  return std::nullopt;
}

bool Member::Update(const Place& place, Pool::Edit edit) {
  bool edited = false;
  const absl::Status status = pool_.Update([&](v1::ClusterMap& map, const Processes& processes) {
    const std::optional<Place> now = PlaceIn(map);
    return edited = now && now->seat.term() == place.seat.term() && now->shard == place.shard &&
                    now->seat.standby().tenure() == place.seat.standby().tenure() &&
                    edit(map, processes);
  });
  return status.ok() && edited;
}

void Member::EndTenure() {
  mu_.lock();
  const std::shared_ptr<Tenure> ended = std::move(tenure_);
  mu_.unlock();
  if (ended == nullptr) return;
  // Whatever waits for the standby must fail, rather than be acknowledged without it.
  if (mirror_ != nullptr) mirror_->journal().Disown();
  mirror_ = nullptr;
  ended->follower().Refuse(absl::FailedPreconditionError("it is no longer that standby"));
  ended->Halt();
  ended->shard().Retire();
  spdlog::info("no longer holding shard {}", ended->index());
}

std::optional<Member::Place> Member::Follow(const v1::ClusterMap& map) {
  std::optional<Place> place = PlaceIn(map);
  const uint64_t id =
      !place ? 0 : (place->primary ? place->seat.primary() : place->seat.standby()).tenure();
  if (tenure() != nullptr && tenure()->id() != id) EndTenure();
  if (!place) return place;
  if (tenure() == nullptr) {
    NodeOptions own = options_;
    own.shard = place->shard;
    const absl::StatusOr<std::shared_ptr<Tenure>> opened =
        Tenure::Open(std::move(own), fs_, network_, &pool_, id, /*standby=*/!place->primary);
    if (!opened.ok()) {
      if (std::exchange(unopened_, id) != id) spdlog::critical("{}", opened.status().message());
      return std::nullopt;
    }
    if (!place->primary) spdlog::info("becoming the standby of shard {}", place->shard);
    const absl::MutexLock lock(mu_);
    tenure_ = *opened;
  }
  Tenure& own = *tenure();
  own.roster().Prune();
  if (!place->primary) return place;
  if (own.shard().is_standby()) {
    spdlog::warn("taking over shard {}", place->shard);
    own.Promote();
  }
  if (place->shard < map.placement().shards() && !stopping_)
    own.Start(place->seat.term(), [this] { doorbell_.Ring(); });
  const v1::Process& standby = place->seat.standby();
  if (mirror_ != nullptr && mirror_->standby().tenure() != standby.tenure()) mirror_ = nullptr;
  if (mirror_ == nullptr && place->seat.has_standby() && !stopping_) {
    mirror_ = std::make_unique<Mirror>(own.shard(), own.roster(), place->shard, standby,
                                       [this] { doorbell_.Ring(); });
  }
  return place;
}

bool Member::MayReseat(const v1::Seat& seat, const Processes& processes) const {
  const std::string& address = seat.primary().address();
  if (address != options_.pool.address &&
      (address != options_.pool.replaces || AtAddressOf(seat.primary(), processes) != nullptr))
    return false;
  if (!CanTakeOver(seat)) return true;
  const v1::Process* standby = AtAddressOf(seat.standby(), processes);
  return standby == nullptr ? Now() - watching_since_ > kStandbyGrace
                            : !IsSame(*standby, seat.standby());
}

void Member::ActAsSpare(const Pool::View& view) {
  const auto edit = [&](v1::ClusterMap& map, const Processes& processes) {
    if (!IsRegistered(pool_.self(), processes) || PlaceIn(map)) return false;
    if (map.seats().empty()) {
      if (options_.pool.shards == 0) return false;
      map.set_cluster(RandomId());
      *map.mutable_placement() = FirstPlacement(options_.pool.shards);
      return AddSeats(options_.pool.shards, processes, map).ok();
    }
    const auto seat = std::ranges::find_if(
        map.seats(), [&](const v1::Seat& any) { return MayReseat(any, processes); });
    if (seat == map.seats().end()) return false;
    Reseat(seat - map.seats().begin(), pool_.self(), map);
    return true;
  };
  v1::ClusterMap trial = *view.map;
  if (stopping_ || !view.error.ok()) return;
  if (edit(trial, view.processes)) {
    pool_.Update(edit).IgnoreError();
  } else if (Now() - watching_since_ > absl::Seconds(3)) {  // Leases take time to come back.
    const std::string obstacle = Obstacle(*view.map, view.processes, options_.pool.shards);
    if (std::exchange(obstacle_, obstacle) != obstacle && !obstacle.empty())
      spdlog::warn("{}", obstacle);
  }
}

void Member::ActAsStandby(const Place& place, const Pool::View& view) {
  Follower& follower = tenure()->follower();
  if (!follower.failure().ok()) {
    DropStandby(place, follower.failure().message());
    return;
  }
  const auto may_take_over = [&](const v1::Seat& seat, const Processes& processes) {
    return CanTakeOver(seat) &&
           (follower.handed_over() || !IsRegistered(seat.primary(), processes));
  };
  if (!may_take_over(place.seat, view.processes) || !follower.CloseIfSilent()) return;
  const bool promoted = Update(place, [&](v1::ClusterMap& map, const Processes& processes) {
    if (!may_take_over(map.seats(static_cast<int>(place.shard)), processes)) return false;
    Promote(place.shard, map);
    return true;
  });
  if (!promoted) follower.Reopen();
}

void Member::DropStandby(const Place& place, std::string_view why) {
  const bool dropped = Update(place, [&](v1::ClusterMap& map, const Processes& /*processes*/) {
    SetStandby(place.shard, {}, map);
    return true;
  });
  if (!dropped) return;
  spdlog::warn("shard {} goes on without its standby {}: {}", place.shard,
               place.seat.standby().address(), why);
  // Its lease may not have ended yet, or it may fail again.
  shunning_ = std::clamp(2 * shunning_, absl::Seconds(1), absl::Minutes(1));
  shunned_[place.seat.standby().incarnation()] = Now() + shunning_;
}

void Member::FindStandby(const Place& place, const Pool::View& view) {
  const auto choose = [&](const v1::ClusterMap& map, Processes processes) {
    // A standby is never given up for one that has failed.
    std::erase_if(processes, [&](const v1::Process& spare) {
      const auto shunned = shunned_.find(spare.incarnation());
      return shunned != shunned_.end() && (place.seat.has_standby() || shunned->second > Now());
    });
    return ChooseStandby(map, processes, place.shard);
  };
  if (stopping_ || !view.error.ok() || !tenure()->shard().CanSeed() ||
      !choose(*view.map, view.processes))
    return;
  Update(place, [&](v1::ClusterMap& map, const Processes& processes) {
    const std::optional<v1::Process> chosen = choose(map, processes);
    if (chosen) SetStandby(place.shard, *chosen, map);
    return chosen.has_value();
  });
}

void Member::ActAsPrimary(const Place& place, const Pool::View& view) {
  const auto is_abandoned = [&](const v1::ClusterMap& map) {
    return map.has_resize() && map.resize().id() != tenure()->resizer()->running();
  };
  if (place.shard == kLeader && is_abandoned(*view.map)) {
    Update(place, [&](v1::ClusterMap& map, const Processes& /*processes*/) {
      const bool abandoned = is_abandoned(map);
      CallOffResize(map);
      return abandoned;
    });
  }
  if (mirror_ == nullptr) {
    FindStandby(place, view);
    return;
  }
  const Journal& journal = mirror_->journal();
  const v1::Seat::Stage stage = mirror_->stage();
  // The end of a lease alone may only mean that etcd could not be reached.
  if (journal.IsLost() || (!IsRegistered(place.seat.standby(), view.processes) &&
                           journal.silence() > Journal::kFreshness)) {
    DropStandby(place, journal.status().ok() ? "it is silent" : journal.status().message());
  } else if (stage > place.seat.stage()) {
    shunning_ = absl::ZeroDuration();
    const bool recorded = Update(place, [&](v1::ClusterMap& map, const Processes& /*processes*/) {
      map.mutable_seats(static_cast<int>(place.shard))->set_stage(stage);
      return true;
    });
    if (recorded && !CanTakeOver(place.seat))
      spdlog::info("the standby {} is up to date", place.seat.standby().address());
  } else {
    FindStandby(place, view);
  }
}

bool Member::IsHealthy(const std::optional<Place>& place, const v1::ClusterMap& map) const {
  if (stopping_ || map.seats().empty()) return false;
  if (place && place->primary) return tenure()->shard().AwaitServing(absl::InfinitePast()).ok();
  // A rolling restart goes on to the next process once this one is healthy.
  return place ? place->seat.stage() == v1::Seat::READY
               : std::ranges::all_of(map.seats(), [&](const v1::Seat& seat) {
                   return seat.stage() == v1::Seat::READY &&
                          seat.primary().address() != options_.pool.address &&
                          seat.standby().address() != options_.pool.address;
                 });
}

void Member::Tick() {
  const Pool::View view = pool_.view();
  watching_since_ = view.error.ok() ? std::min(watching_since_, Now()) : absl::InfiniteFuture();
  const std::optional<Place> place = Follow(*view.map);
  if (!place) {
    ActAsSpare(view);
  } else if (place->primary) {
    ActAsPrimary(*place, view);
  } else {
    ActAsStandby(*place, view);
  }
  const bool healthy = IsHealthy(place, *view.map);
  if (std::exchange(healthy_, healthy) != healthy) on_health_(healthy);
}

std::optional<Member::Place> Member::AwaitRelief(absl::Duration most) {
  for (const absl::Time limit = Now() + most;; absl::SleepFor(absl::Milliseconds(2))) {
    const absl::MutexLock lock(tick_);
    std::optional<Place> place = Follow(*pool_.map());
    if (!place || !CanTakeOver(place->seat) || Now() > limit) return place;
  }
}

absl::Status Member::Stop() {
  std::shared_ptr<Tenure> own;
  {
    const absl::MutexLock lock(tick_);
    stopping_ = true;
    own = tenure();
  }
  pool_.Leave();
  if (own == nullptr) return absl::OkStatus();
  // A standby's primary now drops it, or else is gone, and leaves it the only copy.
  own->follower().Refuse(absl::FailedPreconditionError("it is stopping"));
  if (own->shard().is_standby()) AwaitRelief(absl::Seconds(4));
  if (own->shard().is_standby()) return absl::OkStatus();
  own->Halt();
  const bool handed = own->shard().HandOver();
  const std::optional<Place> place = AwaitRelief(handed ? absl::Seconds(2) : absl::ZeroDuration());
  {
    const absl::MutexLock lock(tick_);
    if (place && place->seat.has_standby()) DropStandby(*place, "it has not taken over");
    ended_ = true;
    if (!PlaceIn(*pool_.map())) return absl::OkStatus();
  }
  return own->shard().Shutdown();
}

}  // namespace paramd
