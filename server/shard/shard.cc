#include "server/shard/shard.h"

namespace paramd {

using Phase = ShardLife::Phase;

absl::StatusOr<std::unique_ptr<Shard>> Shard::Open(const NodeOptions& options, Runtime& runtime,
                                                   PeerClients& peers, const Pool* pool,
                                                   bool standby) {
  std::unique_ptr<Shard> shard(
      new Shard(options, runtime, peers, pool, standby ? Phase::kUnseeded : Phase::kStarting));
  RETURN_IF_ERROR(shard->core_.ledger.Load());
  return shard;
}

std::optional<Turns::Scope> Shard::ScopeOf(const v1::PeerRequest& envelope) const {
  if (envelope.has_adopt() || envelope.has_hold() || envelope.has_drain() || envelope.has_act())
    return cuts_.ScopeOf(envelope);
  if (envelope.has_move() && !ResizeParticipant::OnlyWaits(envelope.move()))
    return Turns::Scope::Everything();
  return std::nullopt;
}

absl::StatusOr<Turns::Turn> Shard::Admit(const v1::PeerRequest& envelope) {
  if (core_.life.stopping()) return Stopping();
  const uint64_t term = envelope.term();
  if (term > term_) {
    // Once a new leader has an answer, no step of the old one's may be under way.
    const Turns::Turn alone = TakeEverything();
    term_ = std::max<uint64_t>(term_, term);
  }
  Turns::Turn turn;
  if (std::optional<Turns::Scope> scope = ScopeOf(envelope))
    turn = core_.turns.Take(*std::move(scope));
  // Either can have come about during the wait for the turn.
  if (core_.life.stopping()) return Stopping();
  if (term < std::max<uint64_t>(term_, core_.peers.map()->seats(kLeader).term()))
    return absl::UnavailableError("another process has become the leader");
  return turn;
}

bool Shard::WantsStandby() const {
  const ShardLife& life = core_.life;
  return life.is_serving() ||
         (!life.stopping() && !life.is_standby() && core_.slots.migration() != nullptr);
}

bool Shard::CanSeed() const {
  return WantsStandby() || core_.life.has_served() || core_.life.phase() == Phase::kPromoted;
}

bool Shard::TryToAttach(const std::shared_ptr<LogShipper>& standby) {
  const absl::StatusOr<Turns::Turn> turn =
      core_.turns.TakeBy(Turns::Scope::Everything(), "", absl::InfinitePast());
  if (!turn.ok() || !CanSeed() || !core_.reconciler.crashed().empty()) return false;
  core_.standby.Attach(standby);
  core_.standby.Log([&](v1::Event& event) {
    *event.mutable_seed()->mutable_ledger() = core_.ledger.Copy();
    *event.mutable_seed()->mutable_placement() = core_.slots.placement();
  });
  core_.slots.LogHolding();
  core_.jobs.Attach(standby);
  return true;
}

bool Shard::HandOver() {
  const std::shared_ptr<LogShipper> standby = core_.standby.required();
  if (standby == nullptr) return false;
  Retire();
  core_.standby.Log([](v1::Event& event) { event.set_handover(true); });
  return standby->Flush(Now() + absl::Seconds(2)).ok();
}

absl::Status Shard::Replay(const v1::Event& event) {
  const Turns::Turn turn = TakeEverything();
  return replayer_.Replay(event);
}

void Shard::Promote() {
  // The last primary may have shown a reader some of a push that this copy will never get.
  for (const JobPtr& job : jobs()) job->BlurVersions();
  core_.life.SetObstacle(absl::UnavailableError("it has just taken over"));
  core_.life.Enter(Phase::kPromoted);
}

void Shard::Interrupt() {
  core_.life.Stop();
  if (const std::shared_ptr<LogShipper> standby = core_.standby.shipper()) standby->Unbind();
  if (const std::shared_ptr<SlotMigration> migration = core_.slots.migration())
    migration->Interrupt();
  core_.slots.collector().Interrupt();
  core_.progress.Interrupt();
  core_.team_news.Wake();
  core_.saver.Abort();
  for (const JobPtr& job : jobs()) job->cuts().Stop();
}

void Shard::Retire() {
  // The first call ends the leader's step that is under way. The second ends what that step has
  // started meanwhile, such as a save or a new job, and no step can follow it.
  Interrupt();
  const Turns::Turn turn = TakeEverything();
  Interrupt();
  core_.slots.SetMigration(nullptr);
  core_.slots.collector().Await(/*hurry=*/true);
}

absl::Status Shard::Shutdown() {
  Retire();
  const Turns::Turn turn = TakeEverything();
  // If it has handed over, the map may give it either its old slots or its new ones.
  const SlotSet slots =
      core_.slots.complete() ? core_.owned_slots.held() : core_.owned_slots.served();
  if (!core_.life.is_ahead_of_disk() || slots.none()) return absl::OkStatus();
  // The disk may have missed a change to the ledger, and the next start keeps only what that lists.
  RETURN_IF_ERROR(core_.ledger.file().Write(core_.ledger.Copy(), /*addition=*/false));
  return core_.saver.WriteShutdownFile(jobs(), core_.Extent(slots));
}

}  // namespace paramd
