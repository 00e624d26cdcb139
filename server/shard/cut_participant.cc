#include "server/shard/cut_participant.h"

#include "server/shard/adoption.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

using Phase = ShardLife::Phase;

absl::Status OutOfOrder() {
  return absl::UnavailableError("the request is not of the shard's present cut");
}

template <typename Cuts>
auto FindCut(Cuts& cuts, uint64_t serial) {
  return std::ranges::find(cuts, serial, [](const auto& cut) { return cut.second.serial; });
}

}  // namespace

Turns::Scope CutParticipant::ScopeOf(const Request& envelope) const {
  using Scope = Turns::Scope;
  if (envelope.has_adopt())
    return envelope.adopt().has_placement() ? Scope::Everything() : Scope::Ledger();
  std::string job = envelope.hold().job();
  if (!envelope.has_hold()) {
    const ReaderMutexLock lock(mu_);
    const auto cut = FindCut(cuts_, envelope.serial());
    // The cut's Hold may still be waiting for its turn.
    job = cut == cuts_.end() ? envelope.act().job() : cut->first;
  }
  if (job.empty()) return Scope::Everything();
  return envelope.act().has_adopt() ? Scope::Ledger(std::move(job)) : Scope::Job(std::move(job));
}

void CutParticipant::Report(v1::ReportReply& reply) const {
  const ReaderMutexLock lock(mu_);
  reply.set_serial(serial_);
  reply.set_overlaps(true);
  reply.set_joining(shard_.life.NeedsLeader());
  if (shard_.life.phase() != Phase::kServing) return;
  for (const auto& [job, cut] : cuts_) {
    if (cut.prepared != absl::InfiniteFuture()) reply.add_prepared(cut.serial);
  }
}

void CutParticipant::TellLife() {
  absl::Time since = absl::InfiniteFuture();
  for (const auto& [job, cut] : cuts_) since = std::min(since, cut.prepared);
  shard_.life.SetPreparedSince(since);
}

absl::Status CutParticipant::CheckNewestAdopt(uint64_t serial) {
  const MutexLock lock(mu_);
  if (serial <= adopted_) return OutOfOrder();
  adopted_ = serial;
  serial_ = std::max(serial_, serial);
  return absl::OkStatus();
}

absl::Status CutParticipant::Adopt(uint64_t serial, const Request::Adopt& adopt,
                                   v1::AdoptReply& reply) {
  // The leader looks for shards that have to rejoin only at the start of its turn, and this one may
  // have restarted since.
  if (shard_.life.is_empty() && (!adopt.has_ledger() || adopt.addition())) return MustRejoin();
  RETURN_IF_ERROR(CheckNewestAdopt(serial));
  ASSIGN_OR_RETURN(reply, paramd::Adopt(shard_, adopt));
  return absl::OkStatus();
}

absl::Status CutParticipant::Hold(uint64_t serial, const Request::Hold& hold,
                                  v1::HoldReply& reply) {
  const std::string& name = hold.job();
  Cut cut{.serial = serial, .began = Now()};
  {
    const MutexLock lock(mu_);
    const auto overlaps = [&](const Cuts::value_type& other) {
      return name.empty() || other.first.empty() || other.first == name;
    };
    for (const Cuts::value_type& other : cuts_) {
      if (overlaps(other)) cut.prepared = std::min(cut.prepared, other.second.prepared);
    }
    // A decision that the shard has missed can only be made up for by a cut of all jobs.
    const bool in_step =
        shard_.life.phase() == Phase::kServing && cut.prepared == absl::InfiniteFuture();
    if (name.empty() ? shard_.life.is_empty() : !in_step) return MustRejoin();
    if (serial <= (name.empty() ? serial_ : std::max(cut_serials_[name], cut_serials_[""])))
      return OutOfOrder();
    serial_ = std::max(serial_, serial);
    if (name.empty()) cut_serials_.clear();
    cut_serials_[name] = serial;
    std::erase_if(cuts_, overlaps);
    cuts_[name] = cut;
  }
  cut.jobs = name.empty() ? shard_.jobs.All() : std::vector{shard_.jobs.FindOrAdd(name)};
  for (const JobPtr& job : cut.jobs) {
    job->cuts().Hold();
    *reply.add_jobs() = job->Export();
  }
  const MutexLock lock(mu_);
  cuts_[name] = std::move(cut);
  return absl::OkStatus();
}

absl::StatusOr<CutParticipant::Cuts::value_type> CutParticipant::Advance(uint64_t serial,
                                                                         Step step) {
  const MutexLock lock(mu_);
  const auto cut = FindCut(cuts_, serial);
  if (cut == cuts_.end() || cut->second.last_step >= step) return OutOfOrder();
  cut->second.last_step = step;
  if (step == Step::kDrain) cut->second.prepared = Now();
  TellLife();
  return *cut;
}

absl::Status CutParticipant::Drain(uint64_t serial, const Request::Drain& drain,
                                   v1::DrainReply& reply) {
  ASSIGN_OR_RETURN(const Cuts::value_type entry, Advance(serial, Step::kDrain));
  const auto& [name, cut] = entry;
  if (name.empty())
    reply.mutable_crashed()->insert(shard_.reconciler.crashed().begin(),
                                    shard_.reconciler.crashed().end());
  for (const JobPtr& job : cut.jobs) {
    const auto found = std::ranges::find(drain.jobs(), job->name(), &v1::JobState::job);
    const v1::JobState& elsewhere =
        found == drain.jobs().end() ? v1::JobState::default_instance() : *found;
    if (!shard_.life.has_served() && reply.crashed().contains(job->name()))
      job->cuts().SkipTo(elsewhere);
    // A rejoin cut does not wait for the rest of a push, whose trainer may be waiting for this
    // shard.
    RETURN_IF_ERROR(job->cuts().Drain(elsewhere, /*finish=*/!drain.rejoin()));

    reply.set_free_bytes(shard_.runtime.memory.Of(job->name()).free_bytes());
    if (job->Inspect(&JobState::recounted)) reply.add_recounted(job->name());
    *reply.add_jobs() = job->Export();
    for (const Entry& tensor : job->Entries()) {
      if (tensor.draft) continue;
      v1::TensorState& state = *reply.add_tensors();
      state.set_job(job->name());
      tensor.Summarize(*state.mutable_info());
      if (drain.rejoin() && tensor.team != nullptr) tensor.team->Save(*state.mutable_team());
    }
  }
  return absl::OkStatus();
}

// After any error the gates stay closed, and the shard soon asks the leader for a rejoin cut.
absl::Status CutParticipant::Act(uint64_t serial, const Request::Act& act) {
  const absl::StatusOr<Cuts::value_type> entry = Advance(serial, Step::kAct);
  if (!entry.ok()) {
    // A cut can be called off before its Hold arrives, which then must not close anything.
    const MutexLock lock(mu_);
    serial_ = std::max(serial_, serial);
    cut_serials_[act.job()] = std::max(cut_serials_[act.job()], serial);
    return entry.status();
  }
  const auto& [name, cut] = *entry;
  // Once a resize has handed over, only the map can say which slots to serve.
  if (shard_.slots.complete() || shard_.owned_slots.served().none()) return MustRejoin();

  // First the catalog, and then what refers to it. The ledger of a rejoin cut has the losses, so
  // the crash is told, and only what the load below finds is new.
  const std::map<std::string, std::string> crashed =
      name.empty() ? shard_.reconciler.crashed() : std::map<std::string, std::string>();
  if (act.serve()) shard_.reconciler.ForgetCrash();
  if (act.has_adopt()) {
    RETURN_IF_ERROR(CheckNewestAdopt(serial));
    RETURN_IF_ERROR(paramd::Adopt(shard_, act.adopt()).status());
  }
  if ((act.has_adopt() || name.empty()) && shard_.life.has_served() &&
      !shard_.reconciler.crashed().empty())
    return absl::UnavailableError("the shard could not load all that it was to, and is rejoining");
  for (const v1::TensorState& counts : act.counts())
    AdoptCounts(shard_, counts, crashed.contains(counts.job()));
  for (const JobPtr& job : cut.jobs) {
    job->cuts().ChangeTeams(act.team_change());
    job->rounds().StepAll();
  }

  // The state is final now. A capture only freezes it here, and is written while training goes on.
  if (act.digest() && shard_.standby.required() != nullptr) {
    shard_.standby.Log([&](v1::Event& event) {
      event.mutable_digest()->set_serial(serial);
      event.mutable_digest()->set_job(entry->first);
    });
  }
  if (act.has_save() || act.digest())
    shard_.saver.Start(serial, act, cut.jobs, shard_.Extent(shard_.owned_slots.served()));

  if (act.serve()) RETURN_IF_ERROR(StartServing());
  for (const JobPtr& job : cut.jobs) {
    if (act.serve()) job->liveness().Forgive();
    job->cuts().Release(act.drained());
  }
  if (act.serve()) shard_.team_news.Wake();
  spdlog::debug("a cut held pushes for {:.3f} ms", absl::ToDoubleMilliseconds(Now() - cut.began));

  const bool job_is_gone = !name.empty() && shard_.jobs.Find(name)->name().empty();
  const MutexLock lock(mu_);
  if (job_is_gone) cut_serials_.erase(name);
  cuts_.erase(name);
  TellLife();
  return absl::OkStatus();
}

absl::Status CutParticipant::StartServing() {
  // A shard that was seeded has deleted this file, and can serve even if its disk has failed since.
  const Archive& archive = shard_.archive;
  if (shard_.life.phase() == Phase::kLoaded) {
    ASSIGN_OR_RETURN(const bool resumes, archive.fs().Exists(archive.ShutdownFile()));
    // It is renamed before the first push, so that a start after a crash does not take it for
    // clean.
    if (resumes)
      RETURN_IF_ERROR(
          RenameDurably(archive.fs(), archive.ShutdownFile(), archive.UsedShutdownFile()));
  }
  if (!shard_.life.has_served())
    spdlog::info("serving as {}", shard_.peers.Label(shard_.options.shard));
  shard_.life.Enter(Phase::kServing);
  return absl::OkStatus();
}

}  // namespace paramd
