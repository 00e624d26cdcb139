#include "server/job/job_state.h"

#include <tuple>

#include "absl/strings/str_cat.h"

namespace paramd {
namespace {

TrainerIds SetOf(absl::Span<const uint64_t> ids) { return {ids.begin(), ids.end()}; }

}  // namespace

absl::Status DoesNotFit(std::string_view what) {
  return absl::FailedPreconditionError(absl::StrCat(what, " does not fit this copy of the shard"));
}

JobState::JobState(ChangeLog& log, TrainerMemory& memory, const OwnedSlots& slots, Traffic& traffic,
                   const std::function<void()>& on_team_news)
    : log_(log), memory_(memory), slots_(slots), traffic_(traffic), on_team_news_(on_team_news) {}

Trainer* JobState::FindTrainer(uint64_t id) {
  const auto found = trainers_.find(id);
  return found == trainers_.end() ? nullptr : &found->second;
}

Team* JobState::FindTeam(uint64_t generation) {
  const Entry* entry = catalog_.Find(generation);
  return entry == nullptr ? nullptr : entry->team.get();
}

void JobState::Apply(PushBegun event) {
  Trainer& trainer = trainers_[event.id.trainer];
  if (trainer.begun >= event.id.sequence) return;
  log_.Append([&](v1::Event& logged) { event.ToProto(*logged.mutable_begin()); });
  ++changes_;
  if (trainer.name.empty()) trainer.name = std::move(event.trainer_name);
  if (trainer.is_open()) Close(event.id.trainer, trainer);
  if (!event.push) {
    trainer.begun = trainer.whole = event.id.sequence;
    return;
  }
  const uint64_t for_others = charged_bytes_ - std::min(charged_bytes_, trainer.ProgressBytes());
  trainer.Begin(event.id.sequence, *std::move(event.push));
  Charge(for_others + trainer.ProgressBytes());
  Count(event.id, *trainer.push, &trainer);
}

void JobState::BeginUnnumbered(const OpenPush& push) {
  log_.Append([&](v1::Event& logged) { PushBegun{.push = push}.ToProto(*logged.mutable_begin()); });
  ++changes_;
  Count({}, push, nullptr);
}

void JobState::Count(PushId id, const OpenPush& push, Trainer* trainer) {
  ++traffic_.pushes;
  if (Change{.kind = push.kind}.loads() && !slots_.serves_all()) {
    recounted_ = true;
    on_team_news_();
  }
  const bool is_gradient = push.kind == v1::PushRequest::GRADIENT;
  if (is_gradient) traffic_.staleness.Add(push.staleness);
  traffic_.stale_gradients += (trainer == nullptr ? push.outcomes : trainer->outcomes).size();

  for (const auto& [generation, step] : push.steps) {
    Entry* entry = catalog_.Find(generation);
    if (entry == nullptr) continue;
    const uint64_t steps_before = entry->step;
    const bool taken = entry->Begin(id, push, step);
    if (entry->step < steps_before) log_.AppendRewind(generation, steps_before);
    if (trainer == nullptr || entry->team == nullptr || !is_gradient) continue;

    trainer->teams.push_back(generation);
    if (!entry->team->HasMember(id.trainer)) trainer->round.set_joined(true);
    if (taken) continue;
    // The gradient is late for its round. The record goes with it, since it would claim a step.
    if (generation == push.record_holder) trainer->push->record_holder = 0;
    if (step.skipped) continue;
    trainer->Discard(generation);
    ++traffic_.stale_gradients;
  }
  if (trainer == nullptr) return;
  // The order of a hash map must not reach a message.
  std::ranges::sort(trainer->teams);
  std::ranges::sort(trainer->outcomes, {}, &v1::Outcome::generation);
}

void JobState::Apply(const PartApplied& event) {
  Trainer& trainer = trainers_[event.trainer];
  for (const uint64_t generation : event.discarded) trainer.Discard(generation);
  log_.Append([&](v1::Event& logged) {
    v1::Event::Part& part = *logged.mutable_part();
    part.set_trainer(event.trainer);
    part.set_last(event.last);
    trainer.Report(*part.mutable_reply());
    part.mutable_reply()->set_rows_skipped(event.rows_skipped);
  });
  ++changes_;
  trainer.FinishPart(event.last, event.rows_skipped);
  // Readers have been told that they have this push's versions, and now the weights have changed.
  if (trainer.settled) {
    for (const auto& [generation, step] : trainer.push->steps) {
      if (Entry* entry = catalog_.Find(generation)) entry->blurred = entry->version;
    }
  }
  if (event.last) Close(event.trainer, trainer);
}

void JobState::Apply(PushAbandoned event) {
  log_.Append([&](v1::Event& logged) { logged.set_abandon(event.trainer); });
  if (Trainer* trainer = FindTrainer(event.trainer)) Close(event.trainer, *trainer);
}

void JobState::Apply(const RoundStepped& event) {
  const auto& [generation, round, result] = event;
  log_.Append([&](v1::Event& logged) {
    logged.mutable_stepped()->set_generation(event.generation);
    logged.mutable_stepped()->set_rows_skipped(event.result.rows_skipped);
    logged.mutable_stepped()->set_squared_norm(event.result.squared_norm);
  });
  ++changes_;
  if (Entry* entry = catalog_.Find(generation)) entry->team->Applied(*entry);
  if (result.rows_skipped == 0 && !round.is_probe()) return;

  // Each trainer of the round is told what the round has found.
  const bool vetoed = std::ranges::any_of(round.contributions,
                                          [](const Contribution& one) { return one.terms.veto(); });
  for (const Contribution& contribution : round.contributions) {
    Trainer* trainer = FindTrainer(contribution.terms.trainer());
    if (trainer == nullptr) continue;
    trainer->rows_skipped += result.rows_skipped;
    trainer->round.set_squared_norm(trainer->round.squared_norm() + result.squared_norm);
    if (vetoed) trainer->round.set_vetoed(true);
  }
}

void JobState::Apply(const v1::Event::Marks& event) {
  if (event.ByteSizeLong() == 0) return;
  log_.Append([&](v1::Event& logged) { *logged.mutable_marks() = event; });
  for (const uint64_t id : event.cut_short()) {
    Trainer* trainer = FindTrainer(id);
    if (trainer == nullptr) continue;
    if (trainer->is_open()) Close(id, *trainer);
    trainer->whole = trainer->begun;
    trainer->cut_short = true;
  }
  for (const auto* ids : {&event.silent(), &event.overdue()}) {
    for (const uint64_t id : *ids) {
      Trainer* trainer = FindTrainer(id);
      if (trainer == nullptr || !trainer->is_open()) continue;
      trainer->overdue |= ids == &event.overdue();
      Settle(*trainer);
    }
  }
  if (!event.drained()) return;
  recounted_ = false;
  for (auto& [id, trainer] : trainers_) {
    if (!trainer.is_open()) trainer.push.reset();
  }
  ChargeAfresh();
}

void JobState::Forget(const v1::TeamChange& change) {
  // What a shard that has crashed remembers may have been forgotten since. Its peers have the rest.
  if (team_change_.number() == 0 && change.horizon() > 0)
    std::erase_if(trainers_, [](const auto& trainer) { return trainer.second.outdated; });
  for (const uint64_t id : change.forget()) {
    if (Trainer* trainer = FindTrainer(id); trainer != nullptr && trainer->is_open())
      Close(id, *trainer);
    trainers_.erase(id);
  }
  ChargeAfresh();
}

void JobState::Apply(const v1::TeamChange& event) {
  log_.Append([&](v1::Event& logged) { *logged.mutable_team_change() = event; });
  ++changes_;
  Forget(event);
  team_change_ = event;

  const TrainerIds gone = SetOf(event.gone());
  const TrainerIds paused = SetOf(event.paused());
  const TrainerIds unfinished = SetOf(event.unfinished());
  const TrainerIds abandoned = SetOf(event.abandoned());
  const TrainerIds admit = SetOf(event.admit());
  const TrainerIds close = SetOf(event.close());
  memory_.ReleaseIf([&](uint64_t trainer, absl::Time /*asked*/) { return gone.contains(trainer); });
  Team::Change change{gone, paused, unfinished, abandoned};
  for (const auto& [generation, entry] : catalog_.with_teams()) {
    change.admit = admit.contains(generation);
    change.close = close.contains(generation);
    for (const uint64_t id : entry->team->Apply(change, *entry)) {
      if (Trainer* trainer = FindTrainer(id)) trainer->Discard(generation);
    }
  }

  // A trainer has left in the middle of a push. Its record counts if its gradient does.
  for (const uint64_t id : unfinished) {
    Trainer* trainer = FindTrainer(id);
    if (trainer == nullptr || !change.Removes(id) || !trainer->is_open()) continue;
    if (!abandoned.contains(id)) KeepRecord(id, *trainer);
    // If the push is closed later, its record must not replace that of the rank's next trainer.
    trainer->push->record_holder = 0;
  }
}

void JobState::Settle(const OpenPush& push) {
  for (const auto& [generation, step] : push.steps) {
    if (Entry* entry = catalog_.Find(generation)) entry->Settle(push, step);
  }
}

void JobState::Settle(Trainer& trainer) {
  if (!std::exchange(trainer.settled, true)) Settle(*trainer.push);
}

void JobState::Close(uint64_t id, Trainer& trainer) {
  Settle(trainer);
  bool news = false;
  for (const uint64_t generation : trainer.teams) {
    Team* team = FindTeam(generation);
    if (team == nullptr) continue;
    team->Finish({id, trainer.begun});
    news |= team->joining() > 0 || team->HasQuorum({});
  }
  KeepRecord(id, trainer);
  if (news) on_team_news_();
}

void JobState::KeepRecord(uint64_t id, const Trainer& trainer) {
  Entry* holder = trainer.push ? catalog_.Find(trainer.push->record_holder) : nullptr;
  if (holder == nullptr || !holder->Buffers(trainer.push->kind) ||
      holder->team->InOpenRound({id, trainer.begun}) || trainer.WasDiscarded(holder->generation))
    return;
  holder->records[trainer.rank.value_or(0)] = trainer.push->record;
}

absl::Status JobState::Replay(const v1::Event& event) {
  switch (event.event_case()) {
    case v1::Event::kBegin: {
      PushBegun begun = PushBegun::FromProto(event.begin());
      if (begun.id.trainer != 0) {
        Apply(std::move(begun));
      } else if (begun.push) {
        // Its writes are in the same transaction, and nobody reads a standby.
        BeginUnnumbered(*begun.push);
        Settle(*begun.push);
      }
      break;
    }
    case v1::Event::kPart: {
      const Trainer* trainer = FindTrainer(event.part().trainer());
      if (trainer == nullptr || !trainer->is_open()) return DoesNotFit("a part");
      Apply(PartApplied::FromProto(event.part()));
      break;
    }
    case v1::Event::kAbandon:
      Apply(PushAbandoned{event.abandon()});
      break;
    case v1::Event::kStepped: {
      const v1::Event::Stepped& stepped = event.stepped();
      Team* team = FindTeam(stepped.generation());
      const std::shared_ptr<const Round> round = team == nullptr ? nullptr : team->TakeReady();
      if (round == nullptr) return DoesNotFit("a round");
      Apply(RoundStepped{
          stepped.generation(), *round, {stepped.rows_skipped(), stepped.squared_norm()}});
      break;
    }
    case v1::Event::kMarks:
      Apply(event.marks());
      break;
    case v1::Event::kTeamChange:
      Apply(event.team_change());
      break;
    default:
      return DoesNotFit("an event");
  }
  return absl::OkStatus();
}

v1::JobState JobState::Export() const {
  v1::JobState state;
  state.set_changes(changes_);
  if (team_change_.number() != 0) *state.mutable_team_change() = team_change_;
  for (const auto& [id, trainer] : trainers_) {
    v1::TrainerProgress& progress = *state.add_trainers();
    progress.set_trainer(id);
    trainer.ToProto(progress);
  }
  return state;
}

void JobState::Import(const v1::JobState& state) {
  changes_ = state.changes();
  team_change_ = state.team_change();
  trainers_.clear();
  for (const v1::TrainerProgress& progress : state.trainers())
    trainers_[progress.trainer()] = Trainer::FromProto(progress);
  ChargeAfresh();
}

void JobState::Skip(const v1::TrainerProgress& progress, bool missed) {
  Trainer& trainer = trainers_[progress.trainer()];
  if (progress.begun() <= trainer.begun) missed = trainer.missed;
  const uint64_t begun = std::max(trainer.begun, progress.begun());
  trainer = {.name = progress.name(),
             .begun = begun,
             .whole = begun,
             .outdated = true,
             .teams = {progress.teams().begin(), progress.teams().end()},
             .missed = missed,
             .heard = absl::InfinitePast()};
  if (progress.has_rank()) trainer.rank = progress.rank();
}

// Every shard has to begin a push, so this cannot refuse. The trainer has reserved the room.
void JobState::Charge(uint64_t bytes) {
  if (bytes > charged_bytes_)
    std::ignore = memory_.TryTake(bytes - charged_bytes_, MemoryBudget::Reach::kAny);
  if (bytes < charged_bytes_) memory_.Return(charged_bytes_ - bytes);
  charged_bytes_ = bytes;
}

void JobState::ChargeAfresh() {
  uint64_t bytes = 0;
  for (const auto& [id, trainer] : trainers_) bytes += trainer.ProgressBytes();
  Charge(bytes);
}

}  // namespace paramd
