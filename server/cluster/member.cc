#include "server/cluster/member.h"

#include "proto/base/environment.h"
#include "server/pool/placements.h"
#include "server/pool/seating.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);

v1::Process Self(const NodeOptions& options, const Shard::Contents& contents) {
  v1::Process self;
  self.set_address(options.pool.address);
  self.set_incarnation(RandomId());
  self.set_host(options.pool.host);
  self.set_replaces(options.pool.replaces);
  if (contents.stored) *self.mutable_stored() = *contents.stored;
  return self;
}

}  // namespace

Member::Member(const NodeOptions& options, Runtime& runtime, Network& network, Registry& registry,
               const Shard::Contents& contents)
    : options_(options),
      runtime_(runtime),
      network_(network),
      pool_(registry, Self(options, contents), contents.cluster, runtime.problems,
            [this] { wakeup_.Wake(); }) {}

Member::~Member() {
  ended_ = true;
  wakeup_.Wake();
  thread_ = {};
  EndTenure();
}

std::shared_ptr<Tenure> Member::tenure() const {
  const ReaderMutexLock lock(mu_);
  return tenure_;
}

void Member::Start(std::function<void(bool)> on_health) {
  on_health_ = std::move(on_health);
  thread_ = Task([this] {
    for (; !ended_; wakeup_.WaitFor(kTick)) {
      const MutexLock lock(tick_);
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
  for (const auto kind : {v1::Problem::STOP_ROOM, v1::Problem::BACKUP, v1::Problem::SNAPSHOTS,
                          v1::Problem::STANDBY, v1::Problem::CLUSTER})
    runtime_.problems.Forget(kind);
  spdlog::info("no longer holding shard {}", ended->index());
}

std::optional<Member::Place> Member::Follow(const v1::ClusterMap& map) {
  std::optional<Place> place = PlaceIn(map);
  const uint64_t id =
      !place ? 0 : (place->primary ? place->seat.primary() : place->seat.standby()).tenure();
  if (tenure() != nullptr && tenure()->id() != id) EndTenure();
  if (!place) return place;
  if (tenure() == nullptr) {
    // Its primary chose it before it heard of the stop.
    if (stopping()) return std::nullopt;
    NodeOptions own = options_;
    own.shard = place->shard;
    own.tenure = id;
    const absl::StatusOr<std::shared_ptr<Tenure>> opened =
        Tenure::Open(std::move(own), runtime_, network_, &pool_, /*standby=*/!place->primary);
    if (!opened.ok()) {
      if (std::exchange(unopened_, id) != id) spdlog::critical("{}", opened.status().message());
      return std::nullopt;
    }
    if (!place->primary) spdlog::info("becoming the standby of shard {}", place->shard);
    const MutexLock lock(mu_);
    tenure_ = *opened;
  }
  Tenure& own = *tenure();
  own.roster().Prune();
  if (!place->primary) return place;
  if (own.shard().is_standby()) {
    spdlog::warn("taking over shard {}", place->shard);
    own.Promote();
  }
  if (place->shard < map.placement().shards() && !stopping())
    own.Start(place->seat.term(), [this] { wakeup_.Wake(); });
  const v1::Process& standby = place->seat.standby();
  if (mirror_ != nullptr && mirror_->standby().tenure() != standby.tenure()) mirror_ = nullptr;
  if (mirror_ == nullptr && place->seat.has_standby()) {
    mirror_ = std::make_unique<Mirror>(own.shard(), own.roster(), place->shard, standby,
                                       [this] { wakeup_.Wake(); });
  }
  return place;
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
    for (uint32_t shard = 0; std::cmp_less(shard, map.seats_size()); ++shard) {
      if (!MayReseat(pool_.self(), shard, map.seats(static_cast<int>(shard)), processes,
                     Now() - watching_since_))
        continue;
      Reseat(shard, pool_.self(), map);
      return true;
    }
    return false;
  };
  if (stopping() || !view.error.ok()) return;
  if (v1::ClusterMap trial = *view.map; edit(trial, view.processes)) {
    pool_.Update(edit).IgnoreError();
  } else if (Now() - watching_since_ > kRegistrationGrace) {
    const std::string obstacle = Obstacle(*view.map, view.processes, options_.pool.shards);
    if (std::exchange(obstacle_, obstacle) != obstacle && !obstacle.empty())
      spdlog::warn("{}", obstacle);
  }
}

void Member::TakeOver(const Place& place, bool in_any_case,
                      absl::FunctionRef<bool(const v1::Seat&, const Processes&)> called_for) {
  Follower& follower = tenure()->follower();
  if (!follower.Close(in_any_case)) return;
  const bool promoted = Update(place, [&](v1::ClusterMap& map, const Processes& processes) {
    const v1::Seat& seat = map.seats(static_cast<int>(place.shard));
    if (!CanTakeOver(seat) || !called_for(seat, processes)) return false;
    Promote(place.shard, map);
    return true;
  });
  if (!promoted) follower.Reopen();
}

void Member::ActAsStandby(const Place& place, const Pool::View& view) {
  const Follower& follower = tenure()->follower();
  if (!follower.failure().ok()) {
    DropStandby(place, follower.failure().message());
    return;
  }
  if (!CanTakeOver(place.seat)) return;
  // The only copy takes over whatever the state of its disk. It then passes the shard on to a
  // spare.
  const auto is_alone = [&](const v1::Seat& seat, const Processes& processes) {
    return follower.handed_over() || !IsRegistered(seat.primary(), processes);
  };
  const auto has_bad_primary = [](const v1::Seat& seat, const Processes& processes) {
    return HasDiskError(seat.primary(), processes);
  };
  if (is_alone(place.seat, view.processes)) {
    TakeOver(place, /*in_any_case=*/false, is_alone);
  } else if (has_bad_primary(place.seat, view.processes) && view.error.ok() && disk().ok() &&
             runtime_.CheckDisk().ok()) {
    TakeOver(place, /*in_any_case=*/true, has_bad_primary);
  }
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

Processes Member::WithoutShunned(const Place& place, Processes processes) const {
  // A standby that works is never given up for one that has failed, nor does a stop wait for one.
  const bool for_good =
      stopping() || (place.seat.has_standby() && !HasDiskError(place.seat.standby(), processes));
  std::erase_if(processes, [&](const v1::Process& spare) {
    const auto shunned = shunned_.find(spare.incarnation());
    return shunned != shunned_.end() && !IsSame(spare, place.seat.standby()) &&
           (for_good || shunned->second > Now());
  });
  return processes;
}

void Member::FindStandby(const Place& place, const Pool::View& view) {
  if (phase_ == Phase::kWriting || !view.error.ok()) return;
  std::erase_if(shunned_, [&](const auto& shunned) {
    return shunned.second < Now() &&
           std::ranges::count(view.processes, shunned.first, &v1::Process::incarnation) == 0;
  });
  // A process that cannot keep the shard looks for a successor even if it does not serve.
  const Shard& shard = tenure()->shard();
  if (stopping() || !disk().ok() ? !shard.CanSeed() : !shard.WantsStandby()) return;
  const auto choose = [&](const v1::ClusterMap& map,
                          const Processes& processes) -> std::optional<v1::Process> {
    // A standby on another machine is not worth delaying a stop or a takeover for.
    if (place.seat.has_standby() && (stopping() || !disk().ok()) &&
        !HasDiskError(place.seat.standby(), processes))
      return std::nullopt;
    return ChooseStandby(map, WithoutShunned(place, processes), place.shard);
  };
  if (!choose(*view.map, view.processes)) return;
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
  const absl::Status flowing =
      mirror_ == nullptr ? absl::OkStatus() : mirror_->journal().CheckFlowing();
  // While etcd works, a standby that is lost is dropped below, which is no problem.
  if (flowing.ok() || !view.error.ok()) {
    runtime_.problems.Set(
        v1::Problem::STANDBY,
        flowing.ok()
            ? flowing
            : absl::UnavailableError(place.seat.standby().address() +
                                     " does not answer, and cannot be dropped without etcd"));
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
  if (stopping() || map.seats().empty()) return false;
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
  pool_.SetDiskError(disk().message());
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

}  // namespace paramd
