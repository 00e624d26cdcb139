#include "server/job/job.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "spdlog/spdlog.h"

namespace paramd {

using Position = Trainer::Position;

// The count of changes starts anywhere, so that none from before a crash comes up again.
Job::Job(std::string name, const JobSettings& settings)
    : name_(std::move(name)),
      settings_(settings),
      memory_(settings.budget->Of(name_).trainers()),
      changes_(RandomId()) {}

Position Job::Locate(const v1::PushRequest& request) const {
  const auto trainer = trainers_.find(request.trainer());
  return trainer == trainers_.end() ? Position::kNew : trainer->second.Locate(request);
}

absl::Status Job::AwaitGate(absl::FunctionRef<bool()> admits, absl::Time deadline) {
  while (gate_ != Gate::kStopped) {
    if (admits()) return absl::OkStatus();
    const absl::Time expiry = hold_expiry_;
    const auto woken = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return gate_ == Gate::kStopped || hold_expiry_ != expiry || admits();
    };
    if (mu_.AwaitUntil(woken, std::min(deadline, expiry))) continue;
    if (deadline <= expiry)
      return absl::UnavailableError(gate_ == Gate::kOpen
                                        ? "the trainer's last push is not yet answered"
                                        : "the shard is waiting for the leader to end a cut");
    gate_ = Gate::kOpen;
    hold_expiry_ = absl::InfiniteFuture();
  }
  return absl::UnavailableError("the shard is stopping");
}

// While the gate is closed, tensors may be half way through a restore.
absl::Status Job::AwaitReadable(absl::Time deadline) {
  return AwaitGate([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return gate_ != Gate::kClosed; },
                   deadline);
}

absl::Status Job::CheckLoss(const v1::Caller& caller) const {
  if (!caller.has_loss_seen() || caller.loss_seen() >= loss_.number()) return absl::OkStatus();
  return LossError(loss_.description());
}

absl::Status Job::CheckEpoch(uint64_t epoch) const {
  if (epoch == settings_.owned_slots->epoch()) return absl::OkStatus();
  return absl::UnavailableError("the cluster has been resized; ask for its map again");
}

absl::Status Job::CheckRemembered(const v1::PushRequest& request) const {
  if (request.trainer() == 0 || team_change_.horizon() == 0 ||
      trainers_.contains(request.trainer()))
    return absl::OkStatus();
  const bool is_new = request.caller().has_horizon()
                          ? request.caller().horizon() >= team_change_.horizon()
                          : request.sequence() - 1 <= request.skipped();
  return is_new ? absl::OkStatus()
                : absl::OutOfRangeError("the job has forgotten this trainer; go on as a new one");
}

absl::StatusOr<Position> Job::Enter(const v1::PushRequest& request, absl::Time deadline,
                                    PushMessage& message, uint64_t& epoch) {
  const MutexLock lock(mu_);
  // A retry can arrive while its original is still being applied, and then waits for it.
  const auto admits = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (busy_.contains(request.trainer()) || gate_ == Gate::kClosed) return false;
    return Locate(request) != Position::kNew ||
           (gate_ == Gate::kOpen && !IsHeld(request.trainer()));
  };
  RETURN_IF_ERROR(AwaitGate(admits, deadline));
  epoch = request.caller().has_epoch() ? request.caller().epoch() : settings_.owned_slots->epoch();
  RETURN_IF_ERROR(CheckEpoch(epoch));
  RETURN_IF_ERROR(CheckRemembered(request));
  SettleSilentPushes();
  const Position position = Locate(request);
  if (position == Position::kNew) RETURN_IF_ERROR(CheckLoss(request.caller()));
  const auto trainer = trainers_.find(request.trainer());
  RETURN_IF_ERROR(trainer == trainers_.end() ? Trainer().CheckOrder(request)
                                             : trainer->second.CheckOrder(request));
  if (trainer != trainers_.end()) trainer->second.heard = Now();
  RETURN_IF_ERROR(message.Resolve(catalog_, position != Position::kNew));
  ++inside_;
  if (position == Position::kNew) ++beginning_;
  if (request.trainer() != 0) busy_.insert(request.trainer());
  return position;
}

void Job::Count(PushId id, const OpenPush& push, Trainer* trainer) {
  ++traffic_.pushes;
  if (Change{.kind = push.kind}.loads() && !settings_.owned_slots->serves_all()) {
    recounted_ = true;
    settings_.call_team_monitor();
  }
  if (push.kind == v1::PushRequest::GRADIENT) traffic_.staleness.Add(push.staleness);
  traffic_.stale_gradients += (trainer == nullptr ? push.outcomes : trainer->outcomes).size();
  for (const auto& [generation, tensor_step] : push.steps) {
    Entry* entry = catalog_.Find(generation);
    if (entry == nullptr) continue;
    const uint64_t steps = entry->step;
    const bool taken = entry->Begin(id, push, tensor_step);
    if (entry->step < steps) log_.AppendRewind(generation, steps);
    if (trainer == nullptr || entry->team == nullptr || push.kind != v1::PushRequest::GRADIENT)
      continue;
    trainer->teams.push_back(generation);
    if (!entry->team->HasMember(id.trainer)) trainer->round.set_joined(true);
    if (!taken && generation == push.record_holder) trainer->push->record_holder = 0;
    if (taken || tensor_step.skipped) continue;
    trainer->Discard(generation);
    ++traffic_.stale_gradients;
  }
  if (trainer == nullptr) return;
  // The order of a hash map must not reach a message.
  std::ranges::sort(trainer->teams);
  std::ranges::sort(trainer->outcomes, {}, &v1::Outcome::generation);
}

void Job::Settle(const OpenPush& push) {
  for (const auto& [generation, tensor_step] : push.steps) {
    if (Entry* entry = catalog_.Find(generation)) entry->Settle(push, tensor_step);
  }
}

void Job::Settle(Trainer& trainer) {
  if (!std::exchange(trainer.settled, true)) Settle(*trainer.push);
}

void Job::SettleSilentPushes() {
  const absl::Time now = Now();
  const absl::Time since = now - settings_.limits.silence;
  if (std::max(last_sweep_, forgiven_) > since) return;
  last_sweep_ = now;
  for (auto& [id, trainer] : trainers_) {
    if (trainer.is_open() && trainer.heard < since && !busy_.contains(id)) Settle(trainer);
  }
}

void Job::Close(uint64_t id, Trainer& trainer) {
  Settle(trainer);
  bool needs_team_change = false;
  for (const uint64_t generation : trainer.teams) {
    const Entry* entry = catalog_.Find(generation);
    if (entry == nullptr || entry->team == nullptr) continue;
    entry->team->Finish({id, trainer.begun});
    needs_team_change |= entry->team->joining() > 0 || entry->team->HasQuorum({});
  }
  KeepRecord(id, trainer);
  if (needs_team_change) settings_.call_team_monitor();
}

void Job::LimitRecords(OpenPush& push) {
  const Entry* holder = catalog_.Find(push.record_holder);
  if (holder == nullptr || holder->records.contains(push.rank.value_or(0))) return;
  size_t records = 0;
  for (const Entry* entry : catalog_.Sorted()) records += entry->records.size();
  if (records < kMaxRecordsInJob) return;
  spdlog::error("job {}: a record for {} is not kept, because the job has {} already",
                Quoted(name_), Quoted(holder->name()), records);
  push.record_holder = 0;
}

void Job::LogBegin(uint64_t id, const Trainer& trainer) {
  log_.Append([&](v1::Event& event) {
    trainer.ToProto(*event.mutable_begin());
    event.mutable_begin()->set_trainer(id);
  });
}

absl::StatusOr<bool> Job::Begin(const v1::PushRequest& request, Position position,
                                const absl::Status& checked, PushMessage& message,
                                std::optional<OpenPush>& unnumbered) {
  const MutexLock lock(mu_);
  const absl::Cleanup begun = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    beginning_ -= position == Position::kNew ? 1 : 0;
  };
  RETURN_IF_ERROR(checked);
  if (request.trainer() == 0) {
    LimitRecords(unnumbered.emplace(message.Open(catalog_)));
    if (log_.has_standby()) LogBegin(0, {.push = unnumbered, .rank = unnumbered->rank});
    Count({}, *unnumbered, nullptr);
    RETURN_IF_ERROR(message.Bind(*unnumbered, catalog_));
    return false;
  }
  Trainer& trainer = trainers_[request.trainer()];
  if (position == Position::kNew) {
    if (trainer.name.empty()) trainer.name = request.caller().name();
    // The rest of its last push was refused.
    if (trainer.is_open()) {
      log_.Append([&](v1::Event& event) { event.set_abandon(request.trainer()); });
      Close(request.trainer(), trainer);
      StepRounds(std::vector(trainer.teams));
    }
    BeginPush(trainer, request.sequence(), message.Open(catalog_));
    LimitRecords(*trainer.push);
    LogBegin(request.trainer(), trainer);
    if (trainers_.size() > settings_.remembered_trainers) settings_.call_team_monitor();
    Count({request.trainer(), request.sequence()}, *trainer.push, &trainer);
  }
  if (position != Position::kRepeat) RETURN_IF_ERROR(message.Bind(*trainer.push, catalog_));
  return request.sequence() == trainer.begun && !trainer.teams.empty();
}

void Job::FinishPart(const v1::PushRequest& request, PushMessage& message,
                     const v1::Values& reply) {
  Trainer& trainer = trainers_[request.trainer()];
  // A trainer that has reserved nothing, or not since a failover, keeps the room that it has found.
  trainer.buffered_bytes += message.buffered_bytes();
  if (!request.more() && trainer.buffered_bytes > 0)
    memory_
        .Reserve(request.trainer(), trainer.rank, trainer.buffered_bytes + trainer.ProgressBytes(),
                 0)
        .IgnoreError();
  for (const uint64_t generation : message.Deliver(catalog_)) trainer.Discard(generation);
  log_.Append([&](v1::Event& event) {
    v1::Event::Part& part = *event.mutable_part();
    part.set_trainer(request.trainer());
    part.set_last(!request.more());
    trainer.Report(*part.mutable_reply());
    part.mutable_reply()->set_rows_skipped(reply.rows_skipped());
  });
  EndPart(request.trainer(), trainer, !request.more(), reply);
  if (!request.more()) StepRounds(std::vector(trainer.teams));
}

void Job::EndPart(uint64_t id, Trainer& trainer, bool last, const v1::Values& reply) {
  trainer.FinishPart(last, reply);
  if (trainer.settled) {
    for (const auto& [generation, tensor_step] : trainer.push->steps) {
      if (Entry* entry = catalog_.Find(generation)) entry->blurred = entry->version;
    }
  }
  if (last) Close(id, trainer);
}

absl::Status Job::Push(const v1::PushRequest& request, const Route& route, absl::Time deadline,
                       v1::Values& reply) {
  const absl::Time start = Now();
  PushMessage message(request, route, log_);
  RETURN_IF_ERROR(TakePush(message, request, deadline, reply));
  traffic_.bytes_in += request.values().size();
  traffic_.bytes_out += reply.versions().empty() ? 0 : message.reply_bytes();
  traffic_.push_micros.Add(absl::ToInt64Microseconds(Now() - start));
  return absl::OkStatus();
}

absl::Status Job::TakePush(PushMessage& message, const v1::PushRequest& request,
                           absl::Time deadline, v1::Values& reply) {
  RETURN_IF_ERROR(message.CheckHeader());
  uint64_t epoch = 0;
  ASSIGN_OR_RETURN(const Position position, Enter(request, deadline, message, epoch));
  const absl::Status checked =
      message.Check(settings_.owned_slots->serves_all(), position == Position::kRepeat);
  ChangeLog::Transaction transaction(log_);
  std::optional<OpenPush> unnumbered;
  const absl::StatusOr<bool> waits = Begin(request, position, checked, message, unnumbered);
  if (waits.ok()) message.Run(/*reads=*/!*waits, reply);
  if (reply.rows_skipped() > 0) traffic_.rows_skipped += reply.rows_skipped();
  {
    const MutexLock lock(mu_);
    if (unnumbered) {
      Settle(*unnumbered);
      reply.mutable_outcomes()->Assign(unnumbered->outcomes.begin(), unnumbered->outcomes.end());
    } else if (waits.ok() && position != Position::kRepeat) {
      FinishPart(request, message, reply);
    }
    transaction.End();
    --inside_;
    busy_.erase(request.trainer());
    RETURN_IF_ERROR(waits.status());
    if (position != Position::kRepeat) ++changes_;
    if (unnumbered) return absl::OkStatus();
    const bool last = *waits && !request.more();
    if (last) RETURN_IF_ERROR(AwaitTeams(request, deadline, message, reply));
    if (const auto trainer = trainers_.find(request.trainer()); trainer != trainers_.end())
      trainer->second.Report(reply);
    if (!last || !reply.waiting().empty()) return absl::OkStatus();
    message.Stamp(catalog_);
  }
  message.Resume();
  message.Run(/*reads=*/true, reply);
  // No cut waits for this read, so its slots may have gone elsewhere meanwhile.
  return CheckEpoch(epoch);
}

absl::Status Job::Pull(const v1::PullRequest& request, const Route& route, absl::Time deadline,
                       v1::Values& reply) {
  const absl::Time start = Now();
  PullMessage message;
  uint64_t epoch = 0;
  {
    const MutexLock lock(mu_);
    RETURN_IF_ERROR(AwaitReadable(deadline));
    RETURN_IF_ERROR(CheckLoss(request.caller()));
    SettleSilentPushes();
    RETURN_IF_ERROR(AwaitVersions(request, deadline, reply));
    if (!reply.waiting().empty()) return absl::OkStatus();
    epoch =
        request.caller().has_epoch() ? request.caller().epoch() : settings_.owned_slots->epoch();
    RETURN_IF_ERROR(CheckEpoch(epoch));
    RETURN_IF_ERROR(message.Resolve(request, catalog_));
  }
  const absl::Status read = message.Read(route, reply);
  RETURN_IF_ERROR(CheckEpoch(epoch));
  RETURN_IF_ERROR(read);
  ++traffic_.pulls;
  traffic_.bytes_out += message.reply_bytes();
  traffic_.pull_micros.Add(absl::ToInt64Microseconds(Now() - start));
  return absl::OkStatus();
}

absl::Status Job::Describe(const v1::DescribeRequest& request, absl::Time deadline,
                           v1::DescribeResponse& response) {
  if (request.names_size() > kMaxTensors) {
    return absl::InvalidArgumentError(
        absl::StrCat("a call may name ", kMaxTensors, " tensors at most"));
  }
  const MutexLock lock(mu_);
  RETURN_IF_ERROR(AwaitReadable(deadline));
  const auto describe = [&](const Entry& entry) {
    v1::TensorInfo& info = *response.add_tensors();
    entry.Describe(info);
    const auto record =
        request.has_rank() ? entry.records.find(request.rank()) : entry.records.end();
    if (record != entry.records.end()) info.set_record(record->second);
    if (request.all_records())
      info.mutable_records()->insert(entry.records.begin(), entry.records.end());
  };
  for (const std::string& name : request.names()) {
    ASSIGN_OR_RETURN(const Entry* entry, catalog_.Find(name, 0));
    describe(*entry);
  }
  if (!request.names().empty()) return absl::OkStatus();
  for (const Entry* entry : catalog_.Sorted()) {
    if (!entry->draft) describe(*entry);
  }
  return absl::OkStatus();
}

absl::Status Job::Scan(const v1::ScanRequest& request, absl::Time deadline,
                       v1::ScanResponse& response) {
  Entry entry;
  {
    const MutexLock lock(mu_);
    RETURN_IF_ERROR(AwaitReadable(deadline));
    ASSIGN_OR_RETURN(const Entry* found, catalog_.Find({}, request.generation()));
    entry.tensor = found->tensor;
    entry.step = found->step;
    response.set_epoch(settings_.owned_slots->epoch());
  }
  std::vector<uint64_t> ids;
  RETURN_IF_ERROR(entry.tensor->Scan(request, entry.step, kMaxScanIds, ids));
  if (ids.size() > kMaxScanIds)
    return absl::ResourceExhaustedError(absl::StrCat("that range has over ", kMaxScanIds, " ids"));
  response.mutable_ids()->Assign(ids.begin(), ids.end());
  return CheckEpoch(response.epoch());
}

void Job::EditCatalog(absl::FunctionRef<bool(Catalog&)> edit) {
  const MutexLock lock(mu_);
  if (edit(catalog_)) ++changes_;
}

std::vector<Entry> Job::Entries() const {
  const MutexLock lock(mu_);
  std::vector<Entry> entries;
  for (const Entry* entry : catalog_.Sorted()) entries.push_back(*entry);
  return entries;
}

uint64_t Job::changes() const {
  const MutexLock lock(mu_);
  return changes_;
}

void Job::BlurVersions() {
  const MutexLock lock(mu_);
  for (const Entry* entry : catalog_.Sorted())
    catalog_.Find(entry->generation)->blurred = entry->version;
}

void Job::SetLoss(const v1::Loss& loss) {
  const MutexLock lock(mu_);
  loss_ = loss;
}

}  // namespace paramd
