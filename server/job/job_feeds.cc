// A job's copies elsewhere: it starts its sinks, and replays what another shard has fed it.

#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "server/job/job.h"

namespace paramd {
namespace {

using Page = v1::Event::Page;

absl::Status Misfit(std::string_view what) {
  return absl::FailedPreconditionError(absl::StrCat(what, " does not fit this copy of the shard"));
}

absl::Status ReplayWrite(const v1::Event::Write& write, Tensor& tensor) {
  const Spec& spec = tensor.spec();
  Change change{.kind = write.kind(), .type = spec.layout.type};
  const Selection selection{.block = write.block(),
                            .ids = write.ids(),
                            .with_state = change.loads(),
                            .steps = write.steps(),
                            .replayed = true,
                            .watermark = write.watermark()};
  ASSIGN_OR_RETURN(const size_t selected, tensor.Measure(selection));
  const size_t bytes = change.deletes() ? 0 : selected;
  if (bytes != write.values().size() || !v1::PushRequest::Kind_IsValid(write.kind()) ||
      (change.deletes() && !spec.layout.is_table()))
    return Misfit("a change");
  if (change.is_step()) {
    RETURN_IF_ERROR(spec.CheckTrainable());
    change.step = spec.optimizer.Prepare(LoadStepParams(write.params(), write.samples()));
    change.step.gradient_scale = write.gradient_scale();
    change.step.clip_value = write.clip_value();
  }
  CordReader reader(write.values());
  Segments segments;
  reader.Split(bytes, change.loads() ? bytes : tensor.segment_unit(), segments);
  if (tensor.Apply(change, selection, segments, nullptr) == 0) return absl::OkStatus();
  return tensor.budget().Refusal("a further row of " + Quoted(spec.name()), spec.StoredRowBytes());
}

}  // namespace

v1::StreamHeader Job::Summary(std::vector<Buffered>* buffered) const {
  v1::StreamHeader header;
  *header.add_jobs() = State();
  const MutexLock lock(mu_);
  for (const Entry* entry : catalog_.Sorted()) {
    std::vector<BufferedGradient::Ptr> gradients;
    entry->Save(name_, *header.add_tensors(), gradients);
    if (buffered == nullptr) continue;
    for (BufferedGradient::Ptr& gradient : gradients)
      buffered->push_back({entry->generation, entry->tensor, std::move(gradient)});
  }
  return header;
}

void Job::SendBuffered(LogSink& sink, const std::vector<Buffered>& buffered) {
  for (const auto& [generation, tensor, gradient] : buffered) {
    const Layout& layout = tensor->spec().layout;
    if (sink.slots() && !layout.is_table() &&
        !(*sink.slots())[BlockSlot(layout.name_hash, gradient->block())])
      continue;
    log_.Send(sink, PageEvent(generation, gradient->block(), gradient->page(), Page::BUFFERED));
  }
}

void Job::Attach(const std::shared_ptr<LogSink>& sink) {
  const ChangeLog::Transaction transaction(log_, /*alone=*/true);
  log_.Attach(sink);
  if (sink->slots()) return;
  std::vector<Buffered> buffered;
  log_.Append([&](v1::Event& event) { *event.mutable_state() = Summary(&buffered); });
  SendBuffered(*sink, buffered);
}

void Job::SendOpenRounds(LogSink& sink) {
  const ChangeLog::Transaction transaction(log_, /*alone=*/true);
  std::vector<Buffered> buffered;
  Summary(&buffered);
  SendBuffered(sink, buffered);
}

bool Job::SendPage(LogSink& sink, PageCursor& cursor) {
  const ChangeLog::Transaction transaction(log_, /*alone=*/true);
  std::shared_ptr<Tensor> tensor;
  uint64_t generation = 0;
  {
    const MutexLock lock(mu_);
    const Entry* entry = catalog_.FindByOrigin(cursor.name, cursor.origin);
    if (entry == nullptr) return false;
    tensor = entry->tensor;
    generation = entry->generation;
  }
  // An alteration may have made the tensor anew, with its rows in another order.
  if (std::exchange(cursor.generation, generation) != generation) cursor.position = {};
  std::vector<std::byte> page;
  const std::optional<uint32_t> block =
      tensor->CopyNext(cursor.position, sink.slots().value_or(~SlotSet()), page);
  if (!page.empty()) log_.Send(sink, PageEvent(generation, *block, page, Page::STORED));
  return block.has_value();
}

void Job::CutShort(absl::Span<const uint64_t> trainers) {
  {
    const ChangeLog::Transaction transaction(log_);
    log_.Append([&](v1::Event& event) {
      event.mutable_cut_short()->mutable_trainers()->Assign(trainers.begin(), trainers.end());
    });
    const MutexLock lock(mu_);
    EndPushes(trainers);
  }
  StepRounds();
}

void Job::EndPushes(absl::Span<const uint64_t> trainers) {
  for (const uint64_t id : trainers) {
    const auto found = trainers_.find(id);
    if (found == trainers_.end()) continue;
    Trainer& trainer = found->second;
    if (trainer.is_open()) Close(id, trainer);
    trainer.whole = trainer.begun;
    trainer.cut_short = true;
  }
}

void Job::FollowOwnedSlots() {
  const ChangeLog::Transaction transaction(log_, /*alone=*/true);
  const SlotSet served = settings_.owned_slots->served();
  const MutexLock lock(mu_);
  for (const Entry* entry : catalog_.Sorted()) {
    entry->tensor->Recount();
    if (entry->team != nullptr) entry->team->KeepOnly(*entry->tensor, served);
  }
  ++changes_;
}

void Job::TakeState(const v1::StreamHeader& state) {
  trainers_.clear();
  for (const v1::JobState& job : state.jobs()) {
    team_change_ = job.team_change();
    for (const v1::TrainerProgress& progress : job.trainers())
      trainers_[progress.trainer()] = Trainer::FromProto(progress);
  }
  RecountProgress();
  for (const v1::TensorState& saved : state.tensors()) {
    Entry* entry = catalog_.Find(saved.info().generation());
    if (entry == nullptr) continue;

    entry->step = saved.info().step();
    entry->samples = saved.info().samples();
    entry->version = saved.info().version();
    entry->unsettled = saved.unsettled();
    if (saved.blurred()) entry->blurred = entry->version;
    entry->records = {saved.records().begin(), saved.records().end()};
    entry->tensor->SetLost(saved.info().lost());
    if (entry->team == nullptr) continue;
    entry->team = std::make_shared<Team>(entry->team->mode());
    entry->team->Merge(saved.team());
  }
}

absl::Status Job::ReplayPage(const Page& page, Tensor& tensor) {
  absl::Cord data = page.data();
  const Bytes bytes = AsBytes(data.Flatten());
  if (page.kind() == Page::STORED) return tensor.Insert(page.block(), bytes);
  std::vector<BufferedGradient::Ptr> gradients;
  RETURN_IF_ERROR(BufferedGradient::Unpack(tensor, settings_.owned_slots->held(), page.block(),
                                           bytes, gradients));
  const MutexLock lock(mu_);
  const Entry* entry = catalog_.Find(page.generation());
  if (entry == nullptr || entry->team == nullptr) return absl::OkStatus();
  for (BufferedGradient::Ptr& gradient : gradients) {
    if (page.kind() == Page::BUFFERED || entry->team->Unfinished(gradient->push()) != nullptr)
      entry->team->Attach(std::move(gradient));
  }
  return absl::OkStatus();
}

absl::Status Job::ReplayData(const v1::Event& event, bool may_overdraw) {
  std::shared_ptr<Tensor> tensor;
  EditCatalog([&](Catalog& catalog) {
    const Entry* entry =
        catalog.Find(event.has_page() ? event.page().generation() : event.write().generation());
    if (entry != nullptr) tensor = entry->tensor;
    return true;
  });
  // It has been removed since.
  if (tensor == nullptr) return absl::OkStatus();
  tensor->set_may_overdraw(may_overdraw);
  const absl::Cleanup at_last = [&] { tensor->set_may_overdraw(false); };
  return event.has_page() ? ReplayPage(event.page(), *tensor) : ReplayWrite(event.write(), *tensor);
}

absl::Status Job::ReplayProgress(const v1::Event& event) {
  const MutexLock lock(mu_);
  ++changes_;
  switch (event.event_case()) {
    case v1::Event::kState:
      TakeState(event.state());
      break;
    case v1::Event::kBegin:
      if (event.begin().trainer() != 0) {
        BeginFor(event.begin());
      } else if (const std::optional<OpenPush> push = Trainer::FromProto(event.begin()).push) {
        Count({}, *push, nullptr);
        Settle(*push);
      }
      break;
    case v1::Event::kPart: {
      const auto trainer = trainers_.find(event.part().trainer());
      if (trainer == trainers_.end() || !trainer->second.is_open()) return Misfit("a part");
      const v1::Values& reply = event.part().reply();
      trainer->second.outcomes.assign(reply.outcomes().begin(), reply.outcomes().end());
      EndPart(trainer->first, trainer->second, event.part().last(), reply);
      break;
    }
    case v1::Event::kAbandon:
      if (const auto trainer = trainers_.find(event.abandon()); trainer != trainers_.end())
        Close(trainer->first, trainer->second);
      break;
    case v1::Event::kStepped: {
      Entry* entry = catalog_.Find(event.stepped().generation());
      const std::shared_ptr<const Round> round =
          entry == nullptr || entry->team == nullptr ? nullptr : entry->team->TakeReady();
      if (round == nullptr) return Misfit("a round");
      EndRound(entry, *round, {event.stepped().rows_skipped(), event.stepped().squared_norm()});
      break;
    }
    case v1::Event::kExpire:
      if (const Entry* entry = catalog_.Find(event.expire().generation()))
        entry->tensor->FreeExpired(SlotsOfRuns(event.expire().slot_runs()), event.expire().steps());
      break;
    case v1::Event::kCutShort:
      EndPushes(event.cut_short().trainers());
      break;
    case v1::Event::kTeamChange:
      Obey(event.team_change());
      break;
    default:
      return Misfit("an event");
  }
  return absl::OkStatus();
}

absl::Status Job::Replay(const v1::Event& event, bool may_overdraw) {
  const ChangeLog::Transaction transaction(log_, /*alone=*/true);
  RETURN_IF_ERROR(event.has_page() || event.has_write() ? ReplayData(event, may_overdraw)
                                                        : ReplayProgress(event));
  if (log_.has_standby()) log_.SendToStandby(event);
  return absl::OkStatus();
}

}  // namespace paramd
