#include "server/host/pool_agent.h"

#include "proto/base/environment.h"
#include "server/membership/placements.h"
#include "server/membership/seating.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);

v1::Process Self(const NodeOptions& options, const DirectoryContents& contents) {
  v1::Process self;
  self.set_address(options.pool.address);
  self.set_incarnation(RandomId());
  self.set_host(options.pool.host);
  self.set_replaces(options.pool.replaces);
  if (contents.stored) *self.mutable_stored() = *contents.stored;
  return self;
}

}  // namespace

PoolAgent::PoolAgent(const NodeOptions& options, Runtime& runtime, Network& network,
                     MetadataStore& store, const DirectoryContents& contents)
    : options_(options),
      runtime_(runtime),
      network_(network),
      pool_(store, Self(options, contents), contents.cluster, runtime.problems,
            [this] { wakeup_.Wake(); }) {}

PoolAgent::~PoolAgent() {
  ended_ = true;
  wakeup_.Wake();
  thread_ = {};
  CloseShardHost();
}

std::shared_ptr<ShardHost> PoolAgent::shard_host() const {
  const ReaderMutexLock lock(mu_);
  return shard_host_;
}

void PoolAgent::Start(std::function<void(bool)> on_health) {
  on_health_ = std::move(on_health);
  thread_ = Task([this] {
    for (; !ended_; wakeup_.WaitFor(kTick)) {
      const MutexLock lock(tick_);
      Tick();
    }
  });
}

std::optional<PoolAgent::Place> PoolAgent::PlaceIn(const v1::ClusterMap& map) const {
  for (uint32_t shard = 0; const v1::Seat& seat : map.seats()) {
    const bool primary = IsSame(seat.primary(), pool_.self());
    if (primary || IsSame(seat.standby(), pool_.self())) return Place{shard, primary, seat};
    ++shard;
  }
  return std::nullopt;
}

bool PoolAgent::Update(const Place& place, Pool::Edit edit) {
  bool edited = false;
  const absl::Status status = pool_.Update([&](v1::ClusterMap& map, const Processes& processes) {
    const std::optional<Place> now = PlaceIn(map);
    return edited = now && now->seat.term() == place.seat.term() && now->shard == place.shard &&
                    now->seat.standby().tenure() == place.seat.standby().tenure() &&
                    edit(map, processes);
  });
  return status.ok() && edited;
}

void PoolAgent::CloseShardHost() {
  mu_.lock();
  const std::shared_ptr<ShardHost> ended = std::move(shard_host_);
  mu_.unlock();
  if (ended == nullptr) return;
  // Whatever waits for the standby must fail, rather than be acknowledged without it.
  if (standby_session_ != nullptr) standby_session_->shipper().Disown();
  standby_session_ = nullptr;
  ended->receiver().Refuse(absl::FailedPreconditionError("it is no longer that standby"));
  ended->Halt();
  ended->shard().Retire();
  for (const auto kind : {v1::Problem::STOP_ROOM, v1::Problem::BACKUP, v1::Problem::SNAPSHOTS,
                          v1::Problem::STANDBY, v1::Problem::CLUSTER})
    runtime_.problems.Forget(kind);
  spdlog::info("no longer holding shard {}", ended->index());
}

std::optional<PoolAgent::Place> PoolAgent::TrackMap(const v1::ClusterMap& map) {
  std::optional<Place> place = PlaceIn(map);
  const uint64_t id =
      !place ? 0 : (place->primary ? place->seat.primary() : place->seat.standby()).tenure();
  if (shard_host() != nullptr && shard_host()->id() != id) CloseShardHost();
  if (!place) return place;
  if (shard_host() == nullptr) {
    // Its primary chose it before it heard of the stop.
    if (stopping()) return std::nullopt;
    NodeOptions own = options_;
    own.shard = place->shard;
    own.tenure = id;
    const absl::StatusOr<std::shared_ptr<ShardHost>> opened =
        ShardHost::Open(std::move(own), runtime_, network_, &pool_, /*standby=*/!place->primary);
    if (!opened.ok()) {
      if (std::exchange(unopened_, id) != id) spdlog::critical("{}", opened.status().message());
      return std::nullopt;
    }
    if (!place->primary) spdlog::info("becoming the standby of shard {}", place->shard);
    const MutexLock lock(mu_);
    shard_host_ = *opened;
  }
  ShardHost& own = *shard_host();
  own.peers().Prune();
  if (!place->primary) return place;
  if (own.shard().life().is_standby()) {
    spdlog::warn("taking over shard {}", place->shard);
    own.Promote();
  }
  if (place->shard < map.placement().shards() && !stopping())
    own.Start(place->seat.term(), [this] { wakeup_.Wake(); });
  const v1::Process& standby = place->seat.standby();
  if (standby_session_ != nullptr && standby_session_->standby().tenure() != standby.tenure())
    standby_session_ = nullptr;
  if (standby_session_ == nullptr && place->seat.has_standby()) {
    standby_session_ = std::make_unique<StandbySession>(own.shard(), own.peers(), place->shard,
                                                        standby, [this] { wakeup_.Wake(); });
  }
  return place;
}

void PoolAgent::ActAsSpare(const Pool::View& view) {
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

void PoolAgent::TakeOver(const Place& place, bool in_any_case,
                         absl::FunctionRef<bool(const v1::Seat&, const Processes&)> called_for) {
  LogReceiver& receiver = shard_host()->receiver();
  if (!receiver.Close(in_any_case)) return;
  const bool promoted = Update(place, [&](v1::ClusterMap& map, const Processes& processes) {
    const v1::Seat& seat = map.seats(static_cast<int>(place.shard));
    if (!CanTakeOver(seat) || !called_for(seat, processes)) return false;
    Promote(place.shard, map);
    return true;
  });
  if (!promoted) receiver.Reopen();
}

void PoolAgent::ActAsStandby(const Place& place, const Pool::View& view) {
  const LogReceiver& receiver = shard_host()->receiver();
  if (!receiver.failure().ok()) {
    DropStandby(place, receiver.failure().message());
    return;
  }
  if (!CanTakeOver(place.seat)) return;
  // The only copy takes over whatever the state of its disk. It then passes the shard on to a
  // spare.
  const auto is_alone = [&](const v1::Seat& seat, const Processes& processes) {
    return receiver.handed_over() || !IsRegistered(seat.primary(), processes);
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

void PoolAgent::DropStandby(const Place& place, std::string_view why) {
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

Processes PoolAgent::WithoutShunned(const Place& place, Processes processes) const {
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

void PoolAgent::FindStandby(const Place& place, const Pool::View& view) {
  if (phase_ == Phase::kWriting || !view.error.ok()) return;
  std::erase_if(shunned_, [&](const auto& shunned) {
    return shunned.second < Now() &&
           std::ranges::count(view.processes, shunned.first, &v1::Process::incarnation) == 0;
  });
  // A process that cannot keep the shard looks for a successor even if it does not serve.
  const Shard& shard = shard_host()->shard();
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

void PoolAgent::ActAsPrimary(const Place& place, const Pool::View& view) {
  const auto is_abandoned = [&](const v1::ClusterMap& map) {
    const std::shared_ptr<Leader> leader = shard_host()->leader();
    return map.has_resize() &&
           (leader == nullptr || map.resize().id() != leader->resizer()->running());
  };
  if (place.shard == kLeader && is_abandoned(*view.map)) {
    Update(place, [&](v1::ClusterMap& map, const Processes& /*processes*/) {
      const bool abandoned = is_abandoned(map);
      CallOffResize(map);
      return abandoned;
    });
  }
  const absl::Status flowing =
      standby_session_ == nullptr ? absl::OkStatus() : standby_session_->shipper().CheckFlowing();
  // While etcd works, a standby that is lost is dropped below, which is no problem.
  if (flowing.ok() || !view.error.ok()) {
    runtime_.problems.Set(
        v1::Problem::STANDBY,
        flowing.ok()
            ? flowing
            : absl::UnavailableError(place.seat.standby().address() +
                                     " does not answer, and cannot be dropped without etcd"));
  }
  if (standby_session_ == nullptr) {
    FindStandby(place, view);
    return;
  }
  const LogShipper& shipper = standby_session_->shipper();
  const v1::Seat::Stage stage = standby_session_->stage();
  // The end of a lease alone may only mean that etcd could not be reached.
  if (shipper.IsLost() || (!IsRegistered(place.seat.standby(), view.processes) &&
                           shipper.silence() > LogShipper::kFreshness)) {
    DropStandby(place, shipper.status().ok() ? "it is silent" : shipper.status().message());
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

bool PoolAgent::IsHealthy(const std::optional<Place>& place, const v1::ClusterMap& map) const {
  if (stopping() || map.seats().empty()) return false;
  if (place && place->primary) return shard_host()->shard().life().is_serving();
  // A rolling restart goes on to the next process once this one is healthy.
  return place ? place->seat.stage() == v1::Seat::READY
               : std::ranges::all_of(map.seats(), [&](const v1::Seat& seat) {
                   return seat.stage() == v1::Seat::READY &&
                          seat.primary().address() != options_.pool.address &&
                          seat.standby().address() != options_.pool.address;
                 });
}

void PoolAgent::Tick() {
  pool_.SetDiskError(disk().message());
  const Pool::View view = pool_.view();
  watching_since_ = view.error.ok() ? std::min(watching_since_, Now()) : absl::InfiniteFuture();
  const std::optional<Place> place = TrackMap(*view.map);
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
