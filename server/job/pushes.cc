#include "server/job/pushes.h"

#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

using Position = Trainer::Position;

// How long a trainer that is in no round keeps its room after it last pushed or asked.
constexpr absl::Duration kRoomLife = absl::Seconds(10);

}  // namespace

struct Pushes::Passage {
  const v1::PushRequest& request;
  const absl::Time deadline;
  v1::Values& reply;
  PushMessage message;

  Position position = Position::kNew;
  uint64_t epoch = 0;
  // The push, if it has no trainer to keep it with.
  std::optional<OpenPush> unnumbered;
  // The push is to a team, so it may read only once the other trainers let it go on.
  bool waits = false;
};

absl::Status Pushes::Push(const v1::PushRequest& request, const Route& route, absl::Time deadline,
                          v1::Values& reply) {
  const absl::Time start = Now();
  liveness_.SettleSilentPushes(start);
  Passage passage{request, deadline, reply, PushMessage(request, route, core_.log)};
  RETURN_IF_ERROR(Take(passage));
  core_.traffic.bytes_in += request.values().size();
  core_.traffic.bytes_out += reply.versions().empty() ? 0 : passage.message.reply_bytes();
  core_.traffic.push_micros.Add(absl::ToInt64Microseconds(Now() - start));
  return absl::OkStatus();
}

// The mutex is held three times, each for bookkeeping alone. The work on the values lies between,
// so messages of different trainers are checked and applied side by side.
absl::Status Pushes::Take(Passage& passage) {
  const v1::PushRequest& request = passage.request;
  PushMessage& message = passage.message;
  v1::Values& reply = passage.reply;

  // Until Begin, a refusal changes nothing. From Enter on there is no early return, because a cut
  // waits for whatever is inside the gate.
  RETURN_IF_ERROR(message.CheckHeader());
  RETURN_IF_ERROR(Enter(passage));
  absl::Status status = message.Check(core_.settings.owned_slots->serves_all(),
                                      passage.position == Position::kRepeat);

  // A standby gets the beginning, the writes and the end of the message together, or none of them.
  ChangeLog::Transaction transaction(core_.log);
  {
    const MutexLock lock(core_.mu);
    if (status.ok()) status = Begin(passage);
    if (passage.position == Position::kNew) core_.gate.RemoveBeginner();
  }
  if (status.ok()) message.Run(/*reads=*/!passage.waits, reply);
  if (reply.rows_skipped() > 0) core_.traffic.rows_skipped += reply.rows_skipped();

  {
    const MutexLock lock(core_.mu);
    if (status.ok() || passage.unnumbered) Finish(passage);
    transaction.End();
    core_.gate.Leave(request.trainer());
    if (!status.ok() || passage.unnumbered) return status;

    // The wait for other trainers is outside the gate, because it may need a cut to end.
    const bool awaits_teams = passage.waits && !request.more();
    if (awaits_teams) {
      RETURN_IF_ERROR(rounds_.AwaitTeams(
          request.trainer(), {request.wait_millis(), passage.deadline}, [&] { message.Suspend(); },
          reply));
    }
    // A repeat gets the same answer as the message that it repeats.
    if (const Trainer* trainer = core_.state.FindTrainer(request.trainer())) trainer->Report(reply);
    if (!awaits_teams || !reply.waiting().empty()) return absl::OkStatus();
    message.Stamp(core_.state.catalog());
  }
  // The pieces have been applied, so this only reads. No cut waits for the read, and its slots may
  // have gone elsewhere meanwhile.
  message.Resume();
  message.Run(/*reads=*/true, reply);
  return core_.CheckEpoch(passage.epoch);
}

// Waits at the gate, finds out whether the message is new, and looks its tensors up.
absl::Status Pushes::Enter(Passage& passage) {
  const v1::PushRequest& request = passage.request;
  const uint64_t id = request.trainer();
  const auto locate = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const Trainer* trainer = core_.state.FindTrainer(id);
    return trainer == nullptr ? Position::kNew : trainer->Locate(request);
  };
  // A retry can arrive while its original is still being applied, and then waits for it.
  const auto admits = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (core_.gate.is_inside(id) || core_.gate.is(Gate::State::kClosed)) return false;
    return locate() != Position::kNew || (core_.gate.is(Gate::State::kOpen) && !rounds_.Holds(id));
  };
  const MutexLock lock(core_.mu);
  RETURN_IF_ERROR(core_.gate.Await(admits, passage.deadline));
  passage.epoch = core_.EpochOf(request.caller());
  RETURN_IF_ERROR(core_.CheckEpoch(passage.epoch));
  RETURN_IF_ERROR(CheckRemembered(request));

  passage.position = locate();
  const bool is_new = passage.position == Position::kNew;
  if (is_new) RETURN_IF_ERROR(core_.CheckLoss(request.caller()));
  Trainer* trainer = core_.state.FindTrainer(id);
  RETURN_IF_ERROR(trainer == nullptr ? Trainer().CheckOrder(request)
                                     : trainer->CheckOrder(request));
  if (trainer != nullptr) trainer->heard = Now();
  RETURN_IF_ERROR(passage.message.Resolve(core_.state.catalog(), /*begun=*/!is_new));

  core_.gate.Enter(id);
  if (is_new) core_.gate.AddBeginner();
  return absl::OkStatus();
}

// A trainer that the job has forgotten must not be taken for a new one, or its retry would be
// applied again.
absl::Status Pushes::CheckRemembered(const v1::PushRequest& request) {
  const uint64_t horizon = core_.state.team_change().horizon();
  if (request.trainer() == 0 || horizon == 0 ||
      core_.state.FindTrainer(request.trainer()) != nullptr)
    return absl::OkStatus();
  const bool is_new = request.caller().has_horizon() ? request.caller().horizon() >= horizon
                                                     : request.sequence() - 1 <= request.skipped();
  return is_new ? absl::OkStatus()
                : absl::OutOfRangeError("the job has forgotten this trainer; go on as a new one");
}

OpenPush Pushes::Open(const PushMessage& message) {
  Catalog& catalog = core_.state.catalog();
  OpenPush push = message.Open(catalog);
  const Entry* holder = catalog.Find(push.record_holder);
  if (holder == nullptr || holder->records.contains(push.rank.value_or(0))) return push;
  size_t records = 0;
  for (const Entry* entry : catalog.Sorted()) records += entry->records.size();
  if (records < kMaxRecordsInJob) return push;
  spdlog::error("job {}: a record for {} is not kept, because the job has {} already",
                Quoted(core_.name), Quoted(holder->name()), records);
  push.record_holder = 0;
  return push;
}

// Begins the push if it is new, and gives each piece the parameters of its step.
absl::Status Pushes::Begin(Passage& passage) {
  const v1::PushRequest& request = passage.request;
  JobState& state = core_.state;
  if (request.trainer() == 0) {
    state.BeginUnnumbered(passage.unnumbered.emplace(Open(passage.message)));
    return passage.message.Bind(*passage.unnumbered, state.catalog());
  }

  Trainer& trainer = state.trainers()[request.trainer()];
  if (passage.position == Position::kNew) {
    // The rest of its last push was refused. A round that waited for that rest steps first.
    if (trainer.is_open()) {
      state.Apply(PushAbandoned{request.trainer()});
      rounds_.StepReady(trainer.teams);
    }
    state.Apply(PushBegun{{request.trainer(), request.sequence()},
                          trainer.name.empty() ? request.caller().name() : "",
                          Open(passage.message)});
    if (state.trainers().size() > core_.settings.remembered_trainers) core_.settings.on_team_news();
  }
  passage.waits = request.sequence() == trainer.begun && !trainer.teams.empty();
  // A repeat binds nothing, so it applies nothing, and only reads.
  return passage.position == Position::kRepeat
             ? absl::OkStatus()
             : passage.message.Bind(*trainer.push, state.catalog());
}

// Notes that the message has been applied, and steps the rounds that it has made whole.
void Pushes::Finish(Passage& passage) {
  const v1::PushRequest& request = passage.request;
  if (const std::optional<OpenPush>& push = passage.unnumbered) {
    core_.state.Settle(*push);
    passage.reply.mutable_outcomes()->Assign(push->outcomes.begin(), push->outcomes.end());
    return;
  }
  if (passage.position == Position::kRepeat) return;

  Trainer& trainer = core_.state.trainers()[request.trainer()];
  const bool last = !request.more();
  trainer.buffered_bytes += passage.message.buffered_bytes();
  // A trainer that has reserved nothing, or not since a failover, keeps the room that it has found.
  if (last && trainer.buffered_bytes > 0)
    core_.memory
        .Reserve(request.trainer(), trainer.rank, trainer.buffered_bytes + trainer.ProgressBytes(),
                 0)
        .IgnoreError();
  core_.state.Apply(PartApplied{request.trainer(), last, passage.reply.rows_skipped(),
                                passage.message.Deliver(core_.state.catalog())});
  if (last) rounds_.StepReady(trainer.teams);
}

absl::Status Pushes::Reserve(const v1::ReserveRequest& request) {
  RETURN_IF_ERROR(CheckRank(request.rank()));
  if (core_.name.empty()) return absl::NotFoundError("the job has no tensors");
  return core_.memory.Reserve(request.trainer(),
                              request.has_rank() ? std::optional(request.rank()) : std::nullopt,
                              request.bytes(), request.trainers());
}

void Pushes::ReleaseIdleRoom() {
  const absl::Time since = Now() - kRoomLife;
  const MutexLock lock(core_.mu);
  core_.memory.ReleaseIf([&](uint64_t id, absl::Time asked) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const Trainer* trainer = core_.state.FindTrainer(id);
    if (asked > since || trainer == nullptr) return asked <= since;
    const auto is_in_team = [&](uint64_t generation) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      const Team* team = core_.state.FindTeam(generation);
      return team != nullptr && team->participants().contains(id);
    };
    return trainer->began <= since && std::ranges::none_of(trainer->teams, is_in_team);
  });
}

}  // namespace paramd
