// How a process of a pool stops without taking a shard's last copy with it.

#include "absl/cleanup/cleanup.h"
#include "proto/base/environment.h"
#include "server/host/pool_agent.h"
#include "server/membership/seating.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

// A primary without a standby serves on for so long if it can get one, which keeps training going.
constexpr absl::Duration kSeedingPatience = absl::Seconds(5);
// A larger shard would not be seeded in that time, which a preemptible machine needs for the write.
constexpr uint64_t kQuickSeedBytes = uint64_t{1} << 30;

// The longest that another process may take over Runtime::CheckDisk.
absl::Time CheckDeadline() { return Now() + absl::Seconds(2); }

}  // namespace

void PoolAgent::SetPhase(Phase phase) {
  const MutexLock lock(tick_);
  phase_ = phase;
}

std::optional<PoolAgent::Place> PoolAgent::AwaitRelief(absl::Duration most) {
  for (const absl::Time limit = Now() + most;; Sleep(absl::Milliseconds(2))) {
    const MutexLock lock(tick_);
    std::optional<Place> place = TrackMap(*pool_.map());
    if (!place || !CanTakeOver(place->seat) || Now() >= limit) return place;
  }
}

// Afterwards its primary has dropped it, or it has become the primary, or etcd has allowed neither.
void PoolAgent::StepDownAsStandby(ShardHost& own) {
  // A primary whose disk has just failed must not be left with the only copy.
  const auto primary_has_bad_disk = [&] {
    const absl::StatusOr<v1::CheckDiskReply> primary =
        own.peers().Call(own.index(), v1::PeerRequest::CheckDisk(), CheckDeadline());
    return primary.ok() && !primary->disk_error().empty();
  };
  if (own.receiver().required() && primary_has_bad_disk() && runtime_.CheckDisk().ok()) {
    const MutexLock lock(tick_);
    if (const std::optional<Place> place = TrackMap(*pool_.map()); place && !place->primary)
      TakeOver(*place, /*in_any_case=*/true, [](auto&&...) { return true; });
  }
  pool_.Leave();
  own.receiver().Refuse(absl::FailedPreconditionError("it is stopping"));
  // Long enough for the lease of a primary that has died to end.
  AwaitRelief(absl::Seconds(4));
}

bool PoolAgent::ExpectsStandby(ShardHost& own) {
  const MutexLock lock(tick_);
  const Pool::View view = pool_.view();
  const std::optional<Place> place = PlaceIn(*view.map);
  if (!place || !view.error.ok() || !own.shard().CanSeed()) return false;
  const v1::Process& standby = place->seat.standby();
  const bool fit = IsRegistered(standby, view.processes) &&
                   !HasDiskError(standby, view.processes) && standby.tenure() != unfit_standby_;
  return fit || !Spares(*view.map, WithoutShunned(*place, view.processes)).empty();
}

bool PoolAgent::HandOver(ShardHost& own, absl::Duration patience) {
  SetPhase(Phase::kHandingOver);
  for (const absl::Time limit = Now() + patience;; Sleep(absl::Milliseconds(10))) {
    const std::optional<Place> place = AwaitRelief(absl::ZeroDuration());
    if (!place) return true;
    const std::shared_ptr<LogShipper> shipper = own.shard().standby().shipper();
    if (CanTakeOver(place->seat) && shipper != nullptr &&
        place->seat.standby().tenure() != unfit_standby_) {
      // Its own probes may not have noticed yet that its disk has failed.
      const absl::StatusOr<v1::CheckDiskReply> asked =
          shipper->Ask(v1::PeerRequest::CheckDisk(), CheckDeadline());
      const std::string disk_error = asked.ok() ? asked->disk_error() : "";
      if (asked.ok() && disk_error.empty()) {
        own.Halt();
        if (own.shard().HandOver() && !AwaitRelief(absl::Seconds(2))) return true;
        // If the shipper has failed, the standby is stopping too. A spare may still be there.
        if (!shipper->IsLost()) return false;
      }
      unfit_standby_ = place->seat.standby().tenure();
      // Without a successor it stays, as a last copy in case this process cannot write its own.
      if (ExpectsStandby(own)) {
        const MutexLock lock(tick_);
        DropStandby(*place, disk_error.empty() ? "it has not taken over" : disk_error);
      }
    }
    if (Now() >= limit || !ExpectsStandby(own)) return false;
  }
}

absl::Status PoolAgent::WriteState(ShardHost& own, absl::Duration disk_timeout) {
  SetPhase(Phase::kWriting);
  return own.WriteState(disk_timeout);
}

absl::Status PoolAgent::StopAsPrimary(ShardHost& own) {
  const absl::Duration last_chance = options_.stop_timeout();
  const bool quick = runtime_.memory.data_bytes() <= kQuickSeedBytes;
  if (HandOver(own, !disk().ok() ? last_chance : kSeedingPatience * (quick ? 1 : 0)))
    return absl::OkStatus();
  // A disk that hangs gets the longer time only once there is no other way.
  const bool other_way = ExpectsStandby(own);
  absl::Status written = WriteState(own, other_way ? options_.disk_timeout : last_chance);
  if (!written.ok() && other_way) {
    spdlog::error("cannot save the state, so it goes to a spare: {}", written.message());
    if (HandOver(own, last_chance)) return absl::OkStatus();
    written = WriteState(own, last_chance);
  }
  const MutexLock lock(tick_);
  const std::optional<Place> place = PlaceIn(*pool_.map());
  // The standby has taken over after all.
  if (!place) return absl::OkStatus();
  const v1::Seat& seat = place->seat;
  if (written.ok() && seat.has_standby() &&
      (!CanTakeOver(seat) || seat.standby().tenure() == unfit_standby_))
    DropStandby(*place, "it cannot take over");
  return written;
}

absl::Status PoolAgent::Stop() {
  SetPhase(Phase::kHandingOver);
  const absl::Cleanup at_last = [&] { pool_.Leave(); };
  const std::shared_ptr<ShardHost> own = shard_host();
  if (own == nullptr) return absl::OkStatus();
  if (own->shard().life().is_standby()) StepDownAsStandby(*own);
  const std::optional<Place> place = AwaitRelief(absl::ZeroDuration());
  if (!place) return absl::OkStatus();
  if (place->primary) {
    // It stays registered, or a standby would take it for dead, and take over whatever its own
    // state.
    pool_.AnnounceStop();
    return StopAsPrimary(*own);
  }
  // Nothing shows that the primary is alive, so a copy that is whole may be the only one.
  const bool whole =
      own->receiver().failure().ok() && (own->receiver().required() || CanTakeOver(place->seat));
  return whole ? WriteState(*own, options_.stop_timeout()) : absl::OkStatus();
}

}  // namespace paramd
