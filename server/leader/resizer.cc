#include "server/leader/resizer.h"

#include "absl/strings/str_cat.h"
#include "proto/base/backoff.h"
#include "proto/base/environment.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "server/membership/placements.h"
#include "server/membership/seating.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

constexpr absl::Duration kPause = absl::Milliseconds(20);
// For a trainer that has fallen silent part way through a push.
constexpr absl::Duration kPatience = absl::Seconds(10);

absl::Status Interrupted() { return absl::UnavailableError("the resize was interrupted"); }

}  // namespace

absl::Status Resizer::Plan(uint32_t shards, const Processes& processes, v1::ClusterMap& map,
                           v1::ResizePlan& plan) const {
  const v1::Placement& present = map.placement();
  plan.Clear();
  plan.set_shards_before(present.shards());
  plan.set_shards(shards);
  if (shards == present.shards()) return absl::OkStatus();
  CallOffResize(map);
  RETURN_IF_ERROR(AddSeats(shards, processes, map));
  map.mutable_resize()->set_id(id_);
  const v1::Placement& target = *map.mutable_resize()->mutable_target() =
      Rebalance(present, shards);

  std::map<std::pair<uint32_t, uint32_t>, uint32_t> moves;
  for (int slot = 0; slot < present.slots_size(); ++slot) {
    if (present.slots(slot) != target.slots(slot))
      ++moves[{present.slots(slot), target.slots(slot)}];
  }
  for (const auto& [way, slots] : moves) {
    v1::ResizePlan::Move& move = *plan.add_moves();
    move.set_from(way.first);
    move.set_to(way.second);
    move.set_slots(slots);
    move.set_bytes(coordinator_.reports()[way.first].memory_bytes() * slots /
                   SlotsOf(present, way.first).count());
  }
  size_t spares = Spares(map, processes).size();
  for (int shard = map.seats_size() - 1; std::cmp_greater_equal(shard, shards); --shard)
    spares += map.seats(shard).has_standby() ? 2 : 1;
  for (uint32_t shard = 0; shard < shards; ++shard) {
    const v1::Seat& seat = map.seats(static_cast<int>(shard));
    if (shard >= present.shards()) plan.add_added(seat.primary().address());
    if (seat.has_standby()) continue;
    if (spares == 0) plan.add_unprotected(shard);
    if (spares > 0) --spares;
  }
  return absl::OkStatus();
}

absl::Status Resizer::Tell(Move::Step step, Audience audience, Move move) {
  move.set_id(id_);
  move.set_step(step);
  v1::PeerRequest envelope;
  if (step == Move::EXPECT) {
    *move.mutable_target() = target_;
    *envelope.mutable_map() = *pool_.map();
  }
  const ShardRange range{
      audience == Audience::kNew ? shards_before_ : 0,
      audience == Audience::kOld ? shards_before_ : std::max(target_.shards(), shards_before_)};
  const bool lengthy = step == Move::AWAIT || step == Move::HAND_OVER;
  return coordinator_.Ask(move, lengthy ? absl::InfiniteFuture() : Soon(), envelope, range)
      .status();
}

Resizer::Move Resizer::Briefing(bool with_seed) {
  Move move;
  if (with_seed) {
    v1::Event::Seed& seed = *move.add_events()->mutable_seed();
    *seed.mutable_ledger() = coordinator_.ledger();
    *seed.mutable_placement() = pool_.map()->placement();
  }
  for (const JobPtr& job : shard_.jobs()) {
    v1::Event& event = *move.add_events();
    event.set_job(job->name());
    *event.mutable_state() = job->replication().Export();
  }
  return move;
}

absl::Status Resizer::CheckRunning() const {
  return coordinator_.move() == id_ && pool_.map()->resize().id() == id_ && !halted_.notified()
             ? absl::OkStatus()
             : Interrupted();
}

absl::Status Resizer::Begin(uint32_t shards, v1::ResizePlan& plan) {
  absl::Status planned;
  RETURN_IF_ERROR(Within("etcd", pool_.Update([&](v1::ClusterMap& map, const Processes& processes) {
    planned = IsSame(map.seats(kLeader).primary(), pool_.self()) &&
                      map.placement().shards() == coordinator_.shards()
                  ? Plan(shards, processes, map, plan)
                  : Interrupted();
    target_ = map.resize().target();
    return planned.ok() && !plan.moves().empty();
  })));
  if (!planned.ok() || plan.moves().empty()) return planned;
  shards_before_ = plan.shards_before();
  coordinator_.BeginMove(id_, shards);
  spdlog::info("resizing from {} shards to {}", shards_before_, shards);
  // The new shards take a moment to take their seats.
  const Move seed = Briefing(/*with_seed=*/true);
  const absl::Time limit = Now() + absl::Seconds(2);
  for (Backoff backoff(absl::Milliseconds(2), kPause);;) {
    absl::Status status = Tell(Move::EXPECT, Audience::kNew, seed);
    if (status.ok()) break;
    if (!absl::IsUnavailable(status) || !backoff.Pause(limit)) return status;
  }
  RETURN_IF_ERROR(Tell(Move::EXPECT, Audience::kOld));
  return Tell(Move::SEND, Audience::kAll);
}

absl::Status Resizer::Copy() {
  RETURN_IF_ERROR(Tell(Move::AWAIT, Audience::kOld));
  // No slot is to be without a standby after the switch, if the pool has one for it.
  const auto is_seeding = [&, limit = Soon()] {
    const Pool::View view = pool_.view();
    // Those that are left by then have failed.
    const bool spares = Now() < limit && !Spares(*view.map, view.processes).empty();
    return std::ranges::any_of(view.map->seats(), [&](const v1::Seat& seat) {
      return seat.has_standby() ? seat.stage() == v1::Seat::SEEDING : spares;
    });
  };
  for (; is_seeding(); Sleep(kPause)) RETURN_IF_ERROR(CheckRunning());
  return coordinator_
      .Ask(v1::PeerRequest::Fetch(), absl::InfiniteFuture(), {}, ShardRange{0, target_.shards()})
      .status();
}

absl::Status Resizer::Commit() {
  bool committed = false;
  const auto commit = [&](v1::ClusterMap& map, const Processes& /*processes*/) {
    committed = map.resize().id() == id_ || map.placement().epoch() == target_.epoch();
    if (map.resize().id() != id_) return false;
    *map.mutable_placement() = target_;
    CallOffResize(map);
    return true;
  };
  // After an error the swap may yet take effect, so nothing can go on until etcd has answered. If
  // it has answered that it is full, a read tells what it has done, and training need not wait for
  // room.
  bool in_doubt = false;
  for (absl::Status status; !(status = pool_.Update(commit)).ok();) {
    in_doubt |= !absl::IsResourceExhausted(status);
    if (!in_doubt && pool_.Update([](auto&&...) { return false; }).ok())
      return pool_.map()->placement().epoch() == target_.epoch() ? absl::OkStatus()
                                                                 : Within("etcd", status);
    if (halted_.WaitFor(kPause)) return Interrupted();
  }
  return committed ? absl::OkStatus() : Interrupted();
}

absl::Status Resizer::HandOver(const Drained& drained) {
  Move close;
  for (const uint64_t trainer : Unfinished(drained)) close.add_unfinished(trainer);
  RETURN_IF_ERROR(Tell(Move::CLOSE, Audience::kOld, std::move(close)));
  RETURN_IF_ERROR(Tell(Move::BRIEF, Audience::kNew, Briefing(/*with_seed=*/false)));
  RETURN_IF_ERROR(Tell(Move::HAND_OVER, Audience::kAll));
  return Commit();
}

absl::Status Resizer::Run(uint32_t shards, absl::Time deadline, v1::ResizePlan& plan) {
  RETURN_IF_ERROR(
      coordinator_.ClusterTurn("starting a resize", deadline, [&] { return Begin(shards, plan); }));
  if (plan.moves().empty()) return absl::OkStatus();
  RETURN_IF_ERROR(Copy());
  const absl::Time limit = Now() + kPatience;
  bool waits = true;
  while (std::exchange(waits, false)) {
    // Pushes must not be held for an etcd that is known to be away.
    RETURN_IF_ERROR(Within("etcd", pool_.Update([](auto&&...) { return false; })));
    RETURN_IF_ERROR(Within("etcd", pool_.view().error));
    const absl::Status status =
        coordinator_.ClusterTurn("switching to the new shards", Soon(), [&] {
          RETURN_IF_ERROR(CheckRunning());
          return coordinator_.Switch([&](const Drained& drained) {
            waits = Now() < limit && !Unfinished(drained).empty();
            return waits ? Interrupted() : HandOver(drained);
          });
        });
    if (!waits) RETURN_IF_ERROR(status);
    if (waits) halted_.WaitFor(10 * kPause);
  }
  spdlog::info("the cluster has {} shards now", shards);
  Move tidy;
  tidy.set_step(Move::TIDY);
  coordinator_.Ask(tidy, absl::InfiniteFuture()).IgnoreError();
  return absl::OkStatus();
}

absl::Status Resizer::Resize(const v1::ResizeRequest& request, absl::Time deadline,
                             v1::ResizePlan& plan) {
  if (request.shards() == 0 || request.shards() > kMaxShards)
    return absl::InvalidArgumentError(absl::StrCat("a cluster has 1 to ", kMaxShards, " shards"));
  if (request.dry_run()) {
    return coordinator_.LedgerTurn("", "planning a resize", deadline, [&] {
      const Pool::View view = pool_.view();
      v1::ClusterMap map = *view.map;
      if (map.placement().shards() != coordinator_.shards()) return Interrupted();
      return Plan(request.shards(), view.processes, map, plan);
    });
  }
  return snapshots_.Exclude("resizing the cluster", deadline, [&] {
    id_ = RandomId();
    const absl::Status status = Run(request.shards(), deadline, plan);
    id_ = 0;
    if (status.ok() || plan.moves().empty()) return status;
    spdlog::warn("the resize has stopped: {}", status.message());
    coordinator_.EndMove();
    coordinator_.RejoinIfNeeded(Soon()).IgnoreError();
    return status;
  });
}

}  // namespace paramd
