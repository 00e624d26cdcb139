#include "server/shard/shard.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "server/checkpoint/retention.h"
#include "server/membership/placements.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

using State = v1::ShardStatus;

// How long a prepared shard waits before it asks the leader what became of the cut.
constexpr absl::Duration kPatience = absl::Seconds(1);

constexpr absl::Duration kStandbyPatience = absl::Seconds(30);

// A status or a report must not wait for a disk that hangs.
constexpr absl::Duration kGlance = absl::Milliseconds(500);

absl::Status Stopping() { return absl::UnavailableError("the shard is stopping"); }

}  // namespace

Shard::Shard(const NodeOptions& options, Runtime& runtime, const PeerClients& peers, bool standby)
    : options_(options),
      peers_(peers),
      runtime_(runtime),
      owned_slots_({}),
      budget_(runtime.memory),
      jobs_({&budget_, &owned_slots_, options.shard == kLeader, options.remembered_trainers,
             options.cut, [this] { wakeup_.Wake(); }}),
      archive_(runtime.data, runtime.backup, owned_slots_, progress_),
      recovery_(archive_, options.shard, owned_slots_, budget_, progress_),
      ledger_file_(runtime.data, options),
      saver_(options, archive_, progress_),
      reconciler_(options, jobs_, budget_, recovery_, owned_slots_),
      placement_(peers.map()->placement()),
      standby_(standby),
      state_(standby ? State::STANDBY : State::JOINING) {
  const SlotSet slots = SlotsOf(placement_, options.shard);
  owned_slots_.Set(slots, slots, placement_.epoch());
}

absl::StatusOr<Shard::Contents> Shard::Inspect(const NodeOptions& options, Runtime& runtime) {
  FileSystem& fs = runtime.data;
  constexpr std::string_view kRemedy =
      ". Nothing has been changed. Move the data directory aside, and start with an empty one. If "
      "`paramctl status` then shows lost "
      "data, run `paramctl snapshot restore --shard N --from DIR` with one of the old directory's "
      "snapshots";
  RETURN_IF_ERROR(MakeDirectories(fs, options.data_dir));
  absl::StatusOr<v1::Ledger> ledger = LedgerFile(fs, options).Read();
  if (absl::IsDataLoss(ledger.status())) {
    return absl::DataLossError(absl::StrCat(ledger.status().message(), kRemedy));
  }
  RETURN_IF_ERROR(ledger.status());
  Progress progress;
  const Archive archive(runtime.data, runtime.backup, OwnedSlots::Whole(), progress);
  ASSIGN_OR_RETURN(const bool has_state, archive.HasState());
  if (ledger->version() == 0 && has_state) {
    return absl::DataLossError(
        absl::StrCat(options.data_dir.string(), " holds saved state but no ledger", kRemedy));
  }
  RETURN_IF_ERROR(archive.RemoveLeftovers());
  Contents contents{.cluster = ledger->cluster()};
  // A file that is damaged is reported when the shard loads it.
  const absl::StatusOr<v1::StreamHeader> header = ReadStreamHeader(fs, archive.ShutdownFile());
  if (absl::IsUnavailable(header.status())) return header.status();
  if (header.ok() && header->tenure() != 0) {
    contents.stored.emplace().set_shard(header->shard());
    contents.stored->set_tenure(header->tenure());
  }
  return contents;
}

absl::StatusOr<std::unique_ptr<Shard>> Shard::Open(const NodeOptions& options, Runtime& runtime,
                                                   const PeerClients& peers, bool standby) {
  std::unique_ptr<Shard> shard(new Shard(options, runtime, peers, standby));
  const MutexLock lock(shard->mu_);
  ASSIGN_OR_RETURN(shard->ledger_, shard->ledger_file_.Read());
  return shard;
}

absl::Status Shard::AwaitServing(absl::Time deadline) const {
  if (state_ == State::SERVING) return absl::OkStatus();
  if (standby_) return absl::UnavailableError("this process is a standby");
  const auto joined = [&] { return state_ != State::JOINING; };
  const MutexLock lock(mu_);
  if (!mu_.AwaitUntil(joined, deadline)) {
    // Only a mistake in the configuration is not worth another try.
    const absl::StatusCode code =
        absl::IsFailedPrecondition(obstacle_) ? obstacle_.code() : absl::StatusCode::kUnavailable;
    return {code, absl::StrCat("the shard has not joined its cluster: ", obstacle_.message())};
  }
  return state_ == State::SERVING ? absl::OkStatus() : Stopping();
}

void Shard::SetObstacle(absl::Status obstacle) {
  const MutexLock lock(mu_);
  obstacle_ = std::move(obstacle);
}

void Shard::SetPrepared(absl::Time since) {
  const MutexLock lock(mu_);
  prepared_since_ = since;
}

bool Shard::NeedsRejoin() const {
  const ReaderMutexLock lock(mu_);
  return state_ == State::JOINING || prepared_since_ != absl::InfiniteFuture();
}

bool Shard::AwaitNeedForLeader() const {
  const MutexLock lock(mu_);
  while (state_ == State::SERVING) {
    const absl::Time since = prepared_since_;
    const auto changed = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return state_ != State::SERVING || prepared_since_ != since;
    };
    if (!mu_.AwaitUntil(changed, since + kPatience)) return true;
  }
  return state_ == State::JOINING;
}

void Shard::ReadLedger(absl::FunctionRef<void(const v1::Ledger&)> read) const {
  const ReaderMutexLock lock(mu_);
  read(ledger_);
}

v1::Ledger Shard::CopyLedger() const {
  const ReaderMutexLock lock(mu_);
  return ledger_;
}

uint64_t Shard::LedgerVersion() const {
  const ReaderMutexLock lock(mu_);
  return ledger_.version();
}

v1::ShardStatus Shard::Status(const std::string& job) {
  v1::ShardStatus status;
  status.set_shard(options_.shard);
  status.set_memory_bytes(budget_.used());
  status.set_memory_limit_bytes(budget_.limit());
  status.set_work_done(progress_.done());
  status.set_work_total(progress_.total());
  for (const Entry& entry : jobs_.Find(job)->Entries()) {
    if (entry.draft) continue;
    status.set_tensors(status.tensors() + 1);
    if (entry.tensor->lost()) status.add_lost(entry.name());
  }
  jobs_.Find(job)->liveness().Describe(status);
  {
    const ReaderMutexLock lock(mu_);
    status.set_state(state_);
    if (state_ == State::JOINING) status.set_detail(obstacle_.message());
    if (const auto loss = ledger_.losses().find(job); loss != ledger_.losses().end()) {
      *status.mutable_loss() = loss->second;
    }
    if (const v1::Manifest* newest = NewestSnapshot(ledger_, job))
      *status.mutable_newest_snapshot() = *newest;
  }
  status.set_backed_up(status.has_newest_snapshot() &&
                       archive_.IsBackedUp(status.newest_snapshot(), kGlance).value_or(false));
  return status;
}

absl::Status Shard::CheckRoomForStop() const {
  const absl::StatusOr<uint64_t> free = runtime_.data.Hurried(kGlance).FreeBytes(options_.data_dir);
  const uint64_t needed = Saver::StopBytes(budget_.data_bytes());
  if (!free.ok() || *free >= needed) return absl::OkStatus();
  const uint64_t room = *free + archive_.UsedShutdownBytes(kGlance);
  if (room >= needed) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "it would write about %s to %s, which has room for %s; remove snapshots, or grow the disk",
      HumanBytes(needed), options_.data_dir.string(), HumanBytes(room)));
}

void Shard::LogDiskError(std::string_view what, const absl::Status& status) const {
  if (!status.ok() && runtime_.problems.Get(v1::Problem::DISK).ok())
    spdlog::error("{}: {}", what, status.message());
}

absl::Status Shard::Handle(const Request& request, v1::PeerResponse& response) {
  if (state_ == State::STOPPING) return Stopping();
  // These two can come from any shard. All the others are the leader's.
  if (request.has_log_batch()) return TakeSlots(request, response);
  if (request.has_finish()) return saver_.Finish(request.serial(), response);
  if (request.term() > term_) {
    // Once a new leader has an answer, no step of the old one's may be under way.
    const MutexLock lock(control_);
    term_ = std::max<uint64_t>(term_, request.term());
  }
  RETURN_IF_ERROR(CheckTerm(request.term()));
  switch (request.request_case()) {
    case Request::kMove:
      if (!options_.pooled()) return absl::FailedPreconditionError("the shard is in no pool");
      RETURN_IF_ERROR(Move(request.move(), request.term()));
      return Confirm(Now() + kStandbyPatience);
    case Request::kReport:
      return Report(request.report(), response);

    case Request::kVerify:
      return Verify(request.verify(), response);
    case Request::kBackUp:
      return BackUp(request.back_up(), response);
    default:
      RETURN_IF_ERROR(Control(request, response));
      return Confirm(Now() + kStandbyPatience);
  }
}

absl::Status Shard::CheckTerm(uint64_t term) const {
  return term >= std::max<uint64_t>(term_, peers_.map()->seats(kLeader).term())
             ? absl::OkStatus()
             : absl::UnavailableError("another process has become the leader");
}

absl::Status Shard::BackUp(const Request::BackUp& request, v1::PeerResponse& response) {
  const v1::Ledger ledger = options_.backup_dir.empty() ? v1::Ledger() : CopyLedger();
  if (request.drop_retired()) return archive_.DropRetiredBackups(ledger, request.retired());
  response.set_ledger_version(options_.backup_dir.empty() ? UINT64_MAX : ledger.version());
  absl::Status status = archive_.BackUp(ledger);
  if (state_ != State::STOPPING) runtime_.problems.Set(v1::Problem::BACKUP, status);
  return status;
}

Saver::Extent Shard::Extent(const SlotSet& slots) const {
  return {LedgerVersion(), placement_.shards(), slots,
          !collector_.done() || slots != owned_slots_.held()};
}

absl::Status Shard::Control(const Request& request, v1::PeerResponse& response) {
  const MutexLock lock(control_);
  if (state_ == State::STOPPING) return Stopping();
  RETURN_IF_ERROR(CheckTerm(request.term()));
  // The leader looks for shards that need settling only at the start of its turn, and this one may
  // have restarted, or been left prepared, since.
  const bool loads = request.adopt().has_ledger() && !request.adopt().addition();
  if ((reconciler_.starting() && !loads) || (!request.hold().job().empty() && NeedsRejoin())) {
    return absl::UnavailableError("the shard has to rejoin its cluster first");
  }
  const bool starts = request.has_adopt() || request.has_hold();
  if (starts ? request.serial() <= serial_ : request.serial() != serial_) {
    // A cut can be called off before its Hold arrives.
    if (request.has_act()) serial_ = std::max<uint64_t>(serial_, request.serial());
    return absl::UnavailableError("the request is not of the shard's present cut");
  }
  // The steps of a cut have rising field numbers. One that came twice would act on jobs that are
  // no longer held.
  if (!starts && request.request_case() <= last_step_)
    return absl::UnavailableError("the shard has taken that step of the cut");
  last_step_ = request.request_case();
  serial_ = request.serial();
  switch (request.request_case()) {
    case Request::kAdopt:
      return Adopt(request.adopt(), response);
    case Request::kHold:
      Hold(request.hold(), response);
      return absl::OkStatus();
    case Request::kDrain:
      return Drain(request.drain(), response);
    case Request::kAct:
      return Act(request.act(), response);
    default:
      return absl::InvalidArgumentError("the request is of no known kind");
  }
}

absl::Status Shard::Report(const Request::Report& report, v1::PeerResponse& response) {
  response.set_joining(NeedsRejoin());
  response.set_epoch(owned_slots_.epoch());
  response.set_memory_bytes(budget_.used());
  if (const std::shared_ptr<SlotMigration> present = migration()) response.set_move(present->id());
  response.set_disk_error(runtime_.problems.Get(v1::Problem::DISK).message());
  response.set_serial(serial_);
  uint64_t snapshot_bytes = 0;
  {
    const ReaderMutexLock lock(mu_);
    if (ledger_.version() > report.ledger_version()) *response.mutable_ledger() = ledger_;
    response.set_ledger_version(ledger_.version());
    response.set_cluster(ledger_.cluster());
    if (report.brief()) return absl::OkStatus();
    snapshot_bytes = BytesPerShard(ledger_);
  }
  for (const JobPtr& job : jobs_.All()) {
    v1::JobState& state = *response.add_jobs();
    state.set_job(job->name());
    state.set_changes(job->Inspect(&JobState::changes));
  }
  // A disk that does not answer is no reason to prune.
  const absl::StatusOr<uint64_t> free = runtime_.data.Hurried(kGlance).FreeBytes(options_.data_dir);
  response.set_snapshot_budget(options_.snapshot_budget_bytes.value_or(
      free.ok() ? (*free + snapshot_bytes) / 2 : UINT64_MAX));
  return absl::OkStatus();
}

absl::Status Shard::AdoptLedger(const Request::Adopt& adopt) {
  const v1::Ledger& ledger = adopt.ledger();
  if (adopt.addition() && ledger.version() != LedgerVersion() + 1) {
    return absl::UnavailableError("the shard has missed a change to the ledger");
  }
  bool restores = false;
  {
    const MutexLock lock(mu_);
    restores = !adopt.addition() && ledger.restore() != ledger_.restore();
    if (!adopt.addition()) ledger_.Clear();
    ledger_.MergeFrom(ledger);
  }
  // The leader's copy is durable already. A full disk here must not stop training.
  absl::Status written = ledger_file_.Write(ledger, adopt.addition());
  if (!written.ok() && adopt.addition()) written = ledger_file_.Write(CopyLedger(), false);
  LogDiskError("cannot keep a copy of the ledger", written);

  const absl::Status status = adopt.addition() ? reconciler_.Add(ledger.tensors())
                                               : reconciler_.Match(ledger, adopt.drafts());
  const std::shared_ptr<LogShipper> standby = shipper();
  if (standby != nullptr &&
      (!status.ok() || !reconciler_.crashed().empty() || (restores && !standby->required())))
    standby->Fail(absl::AbortedError("the shard has loaded what the standby may not have"));
  if (state_ != State::SERVING || (status.ok() && reconciler_.crashed().empty())) return status;
  // Only a rejoin cut can tell the trainers.
  SetPrepared(absl::InfinitePast());
  return status;
}

absl::Status Shard::Adopt(const Request::Adopt& adopt, v1::PeerResponse& response) {
  if (adopt.sweep()) saver_.Abort();
  if (adopt.has_placement()) EndMove();
  Log([&](v1::Event& event) { (*event.mutable_adopt() = adopt).clear_team_changes(); });
  if (adopt.has_placement()) RETURN_IF_ERROR(Place(adopt.placement()));
  if (adopt.has_ledger()) RETURN_IF_ERROR(AdoptLedger(adopt));
  if (adopt.sweep()) {
    const v1::Ledger ledger = CopyLedger();
    LogDiskError("cannot tidy the snapshots", archive_.Sweep(ledger));
    LogDiskError("cannot tidy the shutdown file", recovery_.DropUsedShutdownFile(ledger));
  }
  for (const v1::JobState& job : adopt.team_changes())
    jobs_.Find(job.job())->cuts().ChangeTeams(job.team_change());
  for (const JobPtr& job : adopt.has_ledger() ? jobs_.All() : std::vector<JobPtr>()) {
    v1::JobState& state = *response.add_jobs();
    state.set_job(job->name());
    *state.mutable_team_change() = job->Inspect(&JobState::team_change);
  }
  const absl::Status drafted = reconciler_.MatchDrafts(adopt.drafts(), response);
  jobs_.DropEmpty();
  // A draft that does not fit is its creator's problem, and must not undo a decision.
  return adopt.has_ledger() ? absl::OkStatus() : drafted;
}

void Shard::Hold(const Request::Hold& hold, v1::PeerResponse& response) {
  held_since_ = Now();
  held_ = hold.job().empty() ? jobs_.All() : std::vector{jobs_.FindOrAdd(hold.job())};
  for (const JobPtr& job : held_) {
    job->cuts().Hold();
    *response.add_jobs() = job->Export();
  }
}

absl::Status Shard::Drain(const Request::Drain& drain, v1::PeerResponse& response) {
  SetPrepared(Now());
  for (const JobPtr& job : held_) {
    const auto found = std::ranges::find(drain.jobs(), job->name(), &v1::JobState::job);
    const v1::JobState& elsewhere =
        found == drain.jobs().end() ? v1::JobState::default_instance() : *found;
    if (state_ == State::JOINING && reconciler_.crashed().contains(job->name()))
      job->cuts().SkipTo(elsewhere);
    RETURN_IF_ERROR(job->cuts().Drain(elsewhere, /*finish=*/!drain.rejoin()));
    response.set_free_bytes(budget_.Of(job->name()).free_bytes());
    if (job->Inspect(&JobState::recounted)) response.add_recounted(job->name());
    *response.add_jobs() = job->Export();
    for (const Entry& entry : job->Entries()) {
      if (entry.draft) continue;
      v1::TensorState& state = *response.add_tensors();
      state.set_job(job->name());
      entry.Summarize(*state.mutable_info());
      if (drain.rejoin() && entry.team != nullptr) entry.team->Save(*state.mutable_team());
    }
  }
  response.mutable_crashed()->insert(reconciler_.crashed().begin(), reconciler_.crashed().end());
  return absl::OkStatus();
}

absl::Status Shard::StartServing() {
  // A shard that was seeded has deleted the file, and can serve even if its disk has failed since.
  ASSIGN_OR_RETURN(const bool resumes,
                   has_served_ || seeded_ ? false : archive_.fs().Exists(archive_.ShutdownFile()));
  if (resumes) {
    // Before the first push: from then on, to find this file again means a crash.
    RETURN_IF_ERROR(
        RenameDurably(archive_.fs(), archive_.ShutdownFile(), archive_.UsedShutdownFile()));
  }
  whole_ = true;
  if (!std::exchange(has_served_, true))
    spdlog::info("serving as {}", peers_.Label(options_.shard));
  const MutexLock lock(mu_);
  if (state_ == State::JOINING) state_ = State::SERVING;
  return absl::OkStatus();
}

void Shard::TakeCounts(const v1::TensorState& counts, bool crashed) {
  Log([&](v1::Event& event) { *event.mutable_counts() = counts; });
  jobs_.Find(counts.job())->EditCatalog([&](Catalog& catalog) {
    const absl::StatusOr<Entry*> found = catalog.Find(counts.info().definition().name(), 0);
    if (!found.ok()) return false;
    Entry& entry = **found;
    if (crashed && entry.team != nullptr && counts.has_team())
      entry.team->Conform(counts.team(), entry);
    entry.samples = counts.info().samples();
    entry.version = std::max(entry.version, counts.info().version());
    return std::exchange(entry.step, counts.info().step()) != counts.info().step();
  });
}

absl::Status Shard::Act(const Request::Act& act, v1::PeerResponse& response) {
  if (complete_ || owned_slots_.served().none())
    return absl::UnavailableError("the shard has to rejoin its cluster first");
  const std::map<std::string, std::string> crashed = reconciler_.crashed();
  if (act.serve()) reconciler_.ForgetCrash();
  if (act.has_adopt()) RETURN_IF_ERROR(Adopt(act.adopt(), response));
  if (state_ == State::SERVING && !reconciler_.crashed().empty()) {
    return absl::UnavailableError("the shard could not load all that it was to, and is rejoining");
  }
  for (const v1::TensorState& counts : act.counts())
    TakeCounts(counts, crashed.contains(counts.job()));
  for (const JobPtr& job : held_) {
    job->cuts().ChangeTeams(act.team_change());
    job->rounds().StepAll();
  }
  if (const std::shared_ptr<LogShipper> standby = shipper();
      act.digest() && standby != nullptr && standby->required() && !held_.empty()) {
    Log([&, job = held_.front()](v1::Event& event) {
      event.mutable_digest()->set_serial(serial_);
      event.mutable_digest()->set_job(job->name());
    });
  }
  if (act.has_save() || act.digest())
    saver_.Start(serial_, act, held_, Extent(owned_slots_.served()));
  if (act.serve()) RETURN_IF_ERROR(StartServing());
  for (const JobPtr& job : std::exchange(held_, {})) {
    if (act.serve()) job->liveness().Forgive();
    job->cuts().Release(act.drained());
  }
  if (act.serve()) wakeup_.Wake();
  SetPrepared(absl::InfiniteFuture());
  spdlog::debug("a cut held pushes for {:.3f} ms", absl::ToDoubleMilliseconds(Now() - held_since_));
  return absl::OkStatus();
}

absl::Status Shard::Verify(const Request::Verify& verify, v1::PeerResponse& response) {
  const v1::Manifest& manifest = verify.manifest();
  RETURN_IF_ERROR(CheckManifest(manifest));
  RETURN_IF_ERROR(CheckPlainName("job", manifest.job()));
  if (verify.uploaded()) RETURN_IF_ERROR(archive_.AcceptUpload(manifest));
  ASSIGN_OR_RETURN(const std::vector<v1::StreamHeader> parts,
                   archive_.Verify(manifest, /*repair=*/verify.has_restore_prefix()));
  if (!verify.has_restore_prefix()) return absl::OkStatus();
  for (const v1::StreamHeader& part : parts) response.mutable_tensors()->MergeFrom(part.tensors());
  const MutexLock lock(control_);
  return reconciler_.CheckRoom(verify, parts);
}

void Shard::Interrupt() {
  {
    const MutexLock lock(mu_);
    state_ = State::STOPPING;
  }
  if (const std::shared_ptr<LogShipper> standby = shipper()) standby->Unbind();
  if (const std::shared_ptr<SlotMigration> present = migration()) present->Interrupt();
  collector_.Interrupt();
  progress_.Interrupt();
  wakeup_.Wake();
  saver_.Abort();
  for (const JobPtr& job : jobs_.All()) job->cuts().Stop();
}

void Shard::Retire() {
  Interrupt();
  const MutexLock lock(control_);
  Interrupt();  // Again, for whatever the leader's last step has started.
  EndMove();
  collector_.Await(/*hurry=*/true);
}

absl::Status Shard::Shutdown() {
  Retire();
  const MutexLock lock(control_);
  // If it has handed over, the map may give it either its old slots or its new ones.
  const SlotSet slots = complete_ ? owned_slots_.held() : owned_slots_.served();
  if ((!has_served_ && !seeded_) || slots.none()) return absl::OkStatus();
  // The disk may have missed a change to the ledger, and the next start keeps only what that lists.
  RETURN_IF_ERROR(ledger_file_.Write(CopyLedger(), /*addition=*/false));
  return saver_.WriteShutdownFile(jobs_.All(), Extent(slots));
}

}  // namespace paramd
