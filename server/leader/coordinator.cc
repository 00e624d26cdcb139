#include "server/leader/coordinator.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

using Request = v1::PeerRequest;

// For a step that does no long work. Long ones rely on the network to notice a silent shard.
constexpr absl::Duration kQuickStep = absl::Seconds(3);

// The pushes that some shard has begun, and `shard` has not.
Request::Drain PushesToCatchUp(const Answers& held, uint32_t shard) {
  using Key = std::pair<std::string_view, uint64_t>;
  std::map<Key, const v1::TrainerProgress*> furthest;
  for (const v1::PeerResponse& answer : held) {
    for (const v1::JobState& job : answer.jobs()) {
      for (const v1::TrainerProgress& trainer : job.trainers()) {
        const v1::TrainerProgress*& best = furthest[{job.job(), trainer.trainer()}];
        if (best == nullptr || std::pair(trainer.begun(), trainer.has_push()) >
                                   std::pair(best->begun(), best->has_push())) {
          best = &trainer;
        }
      }
    }
  }
  for (const v1::JobState& job : held[shard].jobs()) {
    for (const v1::TrainerProgress& trainer : job.trainers()) {
      const auto best = furthest.find({job.job(), trainer.trainer()});
      if (best != furthest.end() && best->second->begun() == trainer.begun()) furthest.erase(best);
    }
  }
  Request::Drain drain;
  for (const auto& [key, trainer] : furthest) {
    if (drain.jobs().empty() || drain.jobs().rbegin()->job() != key.first)
      drain.add_jobs()->set_job(key.first);
    *drain.mutable_jobs()->rbegin()->add_trainers() = *trainer;
  }
  return drain;
}

// A leader that stops part way through a cut can leave some shards with a team change, and some
// without.
Request::Adopt NewestTeamChanges(const Answers& answers) {
  std::map<std::string_view, const v1::JobState*> newest;
  for (const v1::PeerResponse& answer : answers) {
    for (const v1::JobState& job : answer.jobs()) {
      if (job.team_change().number() == 0) continue;
      const v1::JobState*& best = newest[job.job()];
      if (best == nullptr || job.team_change().number() > best->team_change().number()) best = &job;
    }
  }
  Request::Adopt adopt;
  for (const auto& [name, job] : newest) *adopt.add_team_changes() = *job;
  return adopt;
}

// A LOAD sets step counts where other pushes add to them, so shards that took the two in different
// orders disagree.
void EvenCounts(const Answers& drained, Request::Act& act) {
  std::set<std::string_view> jobs;
  for (const v1::PeerResponse& answer : drained)
    jobs.insert(answer.recounted().begin(), answer.recounted().end());
  if (jobs.empty()) return;
  std::map<std::pair<std::string_view, std::string_view>, uint64_t> origins;
  for (const v1::CatalogEntry& entry : act.adopt().ledger().tensors())
    origins[{entry.job(), entry.definition().name()}] = entry.origin();
  for (v1::TensorState& counts : MergeTensors(drained)) {
    // A tensor that this very cut restores takes the counts of its snapshot.
    const auto origin = origins.find({counts.job(), counts.info().definition().name()});
    const bool restored = origin != origins.end() && origin->second > counts.info().generation();
    if (jobs.contains(counts.job()) && !restored) *act.add_counts() = std::move(counts);
  }
}

// Leaves out what a crashed shard counts, unless all have crashed.
Answers TrustedCounts(const Answers& drained) {
  Answers trusted(1);
  for (const v1::PeerResponse& answer : drained) {
    for (const v1::TensorState& state : answer.tensors()) {
      const auto crashed = [&](const v1::PeerResponse& shard) {
        return shard.crashed().contains(state.job());
      };
      if (!crashed(answer)) *trusted[0].add_tensors() = state;
      if (std::ranges::all_of(drained, crashed)) (*trusted[0].add_tensors() = state).clear_team();
    }
  }
  return trusted;
}

// The trainers whose latest push is whole, or is not, on some shard.
TrainerIds WhosePushIs(bool whole, const Answers& drained) {
  TrainerIds found;
  for (const v1::PeerResponse& answer : drained) {
    for (const v1::JobState& job : answer.jobs()) {
      for (const v1::TrainerProgress& trainer : job.trainers()) {
        // A shard that has crashed passes over a push, whatever became of it.
        if (whole && trainer.missed()) continue;
        if (whole == (trainer.whole() >= trainer.begun())) found.insert(trainer.trainer());
      }
    }
  }
  return found;
}

}  // namespace

std::vector<v1::TensorState> MergeTensors(const Answers& answers) {
  std::map<std::pair<std::string_view, std::string_view>, v1::TensorState> merged;
  for (const v1::PeerResponse& answer : answers) {
    for (const v1::TensorState& state : answer.tensors()) {
      v1::TensorInfo& info =
          *merged.try_emplace({state.job(), state.info().definition().name()}, state)
               .first->second.mutable_info();
      info.set_step(std::max(info.step(), state.info().step()));
      info.set_samples(std::max(info.samples(), state.info().samples()));
      info.set_version(std::max(info.version(), state.info().version()));
      info.set_lost(info.lost() || state.info().lost());
    }
  }
  std::vector<v1::TensorState> tensors;
  tensors.reserve(merged.size());
  for (auto& [key, state] : merged) tensors.push_back(std::move(state));
  return tensors;
}

TrainerIds Unfinished(const Answers& drained) { return WhosePushIs(/*whole=*/false, drained); }

TrainerIds Abandoned(const Answers& drained) {
  TrainerIds abandoned = Unfinished(drained);
  for (const uint64_t trainer : WhosePushIs(/*whole=*/true, drained)) abandoned.erase(trainer);
  return abandoned;
}

absl::StatusOr<Answers> Coordinator::AskEach(absl::FunctionRef<Request(uint32_t)> request,
                                             absl::Time deadline, uint32_t first, uint32_t end) {
  Answers answers(std::max(end, shards()));
  const auto ask = [&](uint32_t shard) {
    Request own = request(shard);
    const std::string label = peers_.Label(shard);
    if (shard != options_.shard)
      return Within(label, peers_.Call(shard, own, deadline, answers[shard]));
    own.MergeFrom(peers_.Envelope(shard));
    return Within(label, ask_self(own, answers[shard]));
  };
  RETURN_IF_ERROR(InParallel(end - std::min(first, end), [&](size_t i) { return ask(first + i); }));
  return answers;
}

absl::StatusOr<Answers> Coordinator::Ask(const Request& request, absl::Time deadline,
                                         std::optional<uint32_t> only) {
  return AskEach([&](uint32_t /*shard*/) { return request; }, deadline, only.value_or(0),
                 only ? *only + 1 : shards());
}

absl::Status Coordinator::AskSeats(const Request& request, absl::Time deadline, uint32_t first,
                                   uint32_t end) {
  return AskEach([&](uint32_t /*shard*/) { return request; }, deadline, first, end).status();
}

absl::Status Coordinator::Turn(std::string_view activity, absl::Time deadline,
                               absl::FunctionRef<absl::Status()> work) {
  return lock_.Run(activity, deadline, [&] {
    RETURN_IF_ERROR(Gather(std::min(deadline, Now() + kQuickStep)));
    const auto is_apart = [&](const v1::PeerResponse& report) {
      return report.joining() || report.ledger_version() != ledger_.version() ||
             report.epoch() != placement_.epoch() || report.move() != move_;
    };
    if (std::ranges::any_of(reports_, is_apart)) RETURN_IF_ERROR(Rejoin());
    return work();
  });
}

absl::Status Coordinator::Gather(absl::Time deadline) {
  placement_ = peers_.map()->placement();
  shards_ = placement_.shards();
  Request request;
  request.mutable_report()->set_ledger_version(ledger_.version());
  request.mutable_report()->set_brief(true);
  ASSIGN_OR_RETURN(reports_, Ask(request, deadline));
  const auto first = std::ranges::find_if(reports_, &v1::PeerResponse::cluster);
  for (uint32_t shard = 0; shard < shards(); ++shard) {
    const v1::PeerResponse& report = reports_[shard];
    if (report.cluster() != 0 && report.cluster() != first->cluster()) {
      return absl::FailedPreconditionError(
          absl::StrFormat("the data directories of %s and %s are from different clusters",
                          peers_.Label(first - reports_.begin()), peers_.Label(shard)));
    }
  }
  for (v1::PeerResponse& report : reports_) {
    serial_ = std::max(serial_, report.serial());
    if (report.ledger().version() <= ledger_.version()) continue;
    ledger_ = std::move(*report.mutable_ledger());
    for (const v1::CatalogEntry& entry : ledger_.tensors())
      generation_ = std::max(generation_, entry.generation());
  }
  return absl::OkStatus();
}

absl::StatusOr<Answers> Coordinator::AskForReports() {
  Request request;
  request.mutable_report()->set_ledger_version(ledger_.version());
  return Ask(request, Now() + kQuickStep);
}

absl::Status Coordinator::CheckDisks() const {
  for (uint32_t shard = 0; shard < reports_.size(); ++shard) {
    if (reports_[shard].disk_error().empty()) continue;
    return {
        options_.pooled() ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition,
        absl::StrCat(peers_.Label(shard), ": ", reports_[shard].disk_error())};
  }
  return absl::OkStatus();
}

absl::Status Coordinator::Rejoin() {
  ++rejoins_;
  move_ = 0;
  if (ledger_.version() == 0) {
    v1::Ledger first;
    first.set_cluster(options_.pooled() ? peers_.map()->cluster() : RandomId());
    RETURN_IF_ERROR(WriteLedger(first, /*addition=*/false));
  }
  // Shards load their state here, before anything is held.
  Request::Adopt adopt;
  *adopt.mutable_ledger() = ledger_;
  *adopt.mutable_placement() = placement_;
  ASSIGN_OR_RETURN(const Answers loaded, SendAdopt(std::move(adopt)));
  if (Request::Adopt missed = NewestTeamChanges(loaded); !missed.team_changes().empty()) {
    RETURN_IF_ERROR(SendAdopt(std::move(missed)).status());
  }
  RETURN_IF_ERROR(RunCut("", /*rejoin=*/true, [&](const Answers& drained) {
                    return DecideRejoin(drained);
                  }).status());
  v1::Ledger rejoined = ledger_;
  rejoined.set_rejoined_version(ledger_.version());
  return Commit(std::move(rejoined), /*addition=*/false, /*sweep=*/true);
}

Request::Act Coordinator::DecideRejoin(const Answers& drained) const {
  Request::Act act;
  act.set_serve(true);
  for (v1::TensorState& counts : MergeTensors(TrustedCounts(drained)))
    *act.add_counts() = std::move(counts);

  std::map<std::string, std::vector<std::string>> accounts;
  for (uint32_t shard = 0; shard < shards(); ++shard) {
    for (const auto& [job, account] : drained[shard].crashed()) {
      accounts[job].push_back(absl::StrCat(peers_.Label(shard), " lost its latest state",
                                           account.empty() ? "" : ": it ", account));
    }
  }
  v1::Ledger& next = *act.mutable_adopt()->mutable_ledger() = ledger_;
  for (const auto& [job, sentences] : accounts) {
    v1::Loss& loss = (*next.mutable_losses())[job];
    const int64_t now = absl::ToUnixMicros(WallTime());
    loss.set_number(std::max<uint64_t>(loss.number() + 1, now));
    loss.set_unix_micros(now);
    loss.set_description(absl::StrJoin(sentences, "; "));
    spdlog::error("job {}: {}", Quoted(job), loss.description());
  }
  // A crash takes versions back. The loss's number, a time in microseconds, is above them all.
  for (v1::TensorState& counts : *act.mutable_counts()) {
    if (accounts.contains(counts.job()))
      counts.mutable_info()->set_version(next.losses().at(counts.job()).number());
  }
  return act;
}

uint64_t Coordinator::NewGeneration() {
  return generation_ = std::max<uint64_t>(generation_ + 1, absl::ToUnixMicros(WallTime()));
}

absl::Status Coordinator::WriteLedger(v1::Ledger& next, bool addition) {
  next.set_version(ledger_.version() + 1);
  RETURN_IF_ERROR(Within(peers_.Label(options_.shard), shard_.ledger_file().Write(next, addition)));
  if (!addition) ledger_.Clear();
  ledger_.MergeFrom(next);
  ledger_bytes_ = (addition ? ledger_bytes_ : 0) + next.ByteSizeLong();
  return absl::OkStatus();
}

void Coordinator::AddDrafts(Request::Adopt& adopt) const {
  for (const auto& [key, draft] : drafts_) *adopt.add_drafts() = draft.entry;
}

absl::StatusOr<Answers> Coordinator::SendAdopt(Request::Adopt adopt) {
  AddDrafts(adopt);
  Request request;
  request.set_serial(++serial_);
  *request.mutable_adopt() = std::move(adopt);
  TellNewShards(request.adopt());
  return Ask(request, absl::InfiniteFuture());
}

void Coordinator::BeginMove(uint64_t id, uint32_t shards) {
  move_ = id;
  shards_after_move_ = shards;
}

void Coordinator::TellNewShards(const Request::Adopt& adopt) {
  if (move_ == 0) return;
  Request request;
  request.set_serial(serial_);
  *request.mutable_adopt() = adopt;
  // Only the resize depends on them.
  if (!AskSeats(request, Now() + kQuickStep, shards(), shards_after_move_).ok()) EndMove();
}

absl::StatusOr<Answers> Coordinator::SendDrafts() { return SendAdopt({}); }

absl::Status Coordinator::Sweep() {
  // The files of a decision that was called off can go only once it is surely overwritten.
  if (shard_.ledger_file().in_doubt()) return Commit(ledger_, /*addition=*/false, /*sweep=*/true);
  Request::Adopt adopt;
  adopt.set_sweep(true);
  return SendAdopt(std::move(adopt)).status();
}

absl::Status Coordinator::Commit(v1::Ledger next, bool addition, bool sweep) {
  RETURN_IF_ERROR(WriteLedger(next, addition));
  Request::Adopt adopt;
  *adopt.mutable_ledger() = std::move(next);
  adopt.set_addition(addition);
  adopt.set_sweep(sweep);
  return SendAdopt(std::move(adopt)).status();
}

absl::StatusOr<Request::Act> Coordinator::Prepare(const std::string& job, bool rejoin,
                                                  Decide decide) {
  Request request;
  request.set_serial(serial_);
  request.mutable_hold()->set_job(job);
  ASSIGN_OR_RETURN(const Answers held, Ask(request, Now() + kQuickStep));

  const auto drain = [&](uint32_t shard) {
    Request own = request;
    *own.mutable_drain() = PushesToCatchUp(held, shard);
    own.mutable_drain()->set_rejoin(rejoin);
    return own;
  };
  ASSIGN_OR_RETURN(const Answers drained,
                   AskEach(drain, Now() + options_.cut.drain + (2 * kQuickStep), 0, shards()));
  ASSIGN_OR_RETURN(Request::Act act, decide(drained));
  act.set_drained(!rejoin);
  if (act.counts().empty()) EvenCounts(drained, act);
  if (act.has_adopt()) {
    RETURN_IF_ERROR(WriteLedger(*act.mutable_adopt()->mutable_ledger(), /*addition=*/false));
    AddDrafts(*act.mutable_adopt());
  }
  return act;
}

absl::StatusOr<uint64_t> Coordinator::RunCut(const std::string& job, bool rejoin, Decide decide) {
  Request request;
  request.set_serial(++serial_);
  absl::StatusOr<Request::Act> act = Prepare(job, rejoin, decide);
  if (!act.ok()) {
    CallOff();
    return act.status();
  }
  *request.mutable_act() = *std::move(act);
  if (request.act().has_adopt()) TellNewShards(request.act().adopt());
  // The decision stands. A shard that fails to act stays closed until a rejoin cut reaches it.
  const absl::Status status = Ask(request, absl::InfiniteFuture()).status();
  if (!status.ok()) return absl::UnavailableError(status.message());
  return request.serial();
}

void Coordinator::CallOff() {
  Request request;
  request.set_serial(serial_);
  request.mutable_act();
  Ask(request, Now() + kQuickStep).IgnoreError();  // A shard that misses this asks again.
}

absl::Status Coordinator::Switch(absl::FunctionRef<absl::Status(const Answers&)> commit) {
  ++serial_;
  const absl::Status status =
      Prepare("", /*rejoin=*/false, [&](const Answers& drained) -> absl::StatusOr<Request::Act> {
        RETURN_IF_ERROR(commit(drained));
        return Request::Act();
      }).status();
  if (!status.ok()) {
    CallOff();
    return status;
  }
  RETURN_IF_ERROR(Gather(Now() + kQuickStep));
  return Rejoin();
}

}  // namespace paramd
