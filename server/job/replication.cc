#include "server/job/replication.h"

#include "absl/cleanup/cleanup.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "server/job/importer.h"

namespace paramd {
namespace {

using Page = v1::Event::Page;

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
    return DoesNotFit("a change");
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

struct Replication::Buffered {
  uint64_t generation;
  std::shared_ptr<Tensor> tensor;
  BufferedGradient::Ptr gradient;
};

v1::StreamHeader Replication::Export(std::vector<Buffered>* buffered) {
  v1::StreamHeader header;
  const MutexLock lock(core_.mu);
  (*header.add_jobs() = core_.state.Export()).set_job(core_.name);
  for (const Entry* entry : core_.state.catalog().Sorted()) {
    std::vector<BufferedGradient::Ptr> gradients;
    entry->Save(core_.name, *header.add_tensors(), gradients);
    if (buffered == nullptr) continue;
    for (BufferedGradient::Ptr& gradient : gradients)
      buffered->push_back({entry->generation, entry->tensor, std::move(gradient)});
  }
  return header;
}

void Replication::SendBuffered(LogSink& sink, const std::vector<Buffered>& buffered) {
  for (const auto& [generation, tensor, gradient] : buffered) {
    const Layout& layout = tensor->spec().layout;
    if (sink.slots() && !layout.is_table() &&
        !(*sink.slots())[BlockSlot(layout.name_hash, gradient->block())])
      continue;
    core_.log.Send(sink,
                   PageEvent(generation, gradient->block(), gradient->page(), Page::BUFFERED));
  }
}

void Replication::Attach(const std::shared_ptr<LogSink>& sink) {
  const ChangeLog::Transaction transaction(core_.log, /*alone=*/true);
  core_.log.Attach(sink);
  if (sink->slots()) return;
  std::vector<Buffered> buffered;
  core_.log.Append([&](v1::Event& event) { *event.mutable_state() = Export(&buffered); });
  SendBuffered(*sink, buffered);
}

void Replication::SendOpenRounds(LogSink& sink) {
  const ChangeLog::Transaction transaction(core_.log, /*alone=*/true);
  std::vector<Buffered> buffered;
  Export(&buffered);
  SendBuffered(sink, buffered);
}

bool Replication::SendPage(LogSink& sink, PageCursor& cursor) {
  const ChangeLog::Transaction transaction(core_.log, /*alone=*/true);
  std::shared_ptr<Tensor> tensor;
  {
    const MutexLock lock(core_.mu);
    const Entry* entry = core_.state.catalog().FindByOrigin(cursor.name, cursor.origin);
    if (entry == nullptr) return false;
    tensor = entry->tensor;
    // An alteration may have made the tensor anew, with its rows in another order.
    if (std::exchange(cursor.generation, entry->generation) != entry->generation)
      cursor.position = {};
  }
  std::vector<std::byte> page;
  const std::optional<uint32_t> block =
      tensor->CopyNext(cursor.position, sink.slots().value_or(~SlotSet()), page);
  if (!page.empty()) core_.log.Send(sink, PageEvent(cursor.generation, *block, page, Page::STORED));
  return block.has_value();
}

// A shard that a resize adds gets the state twice, and the second replaces the first.
void Replication::Import(const v1::StreamHeader& state) {
  const MutexLock lock(core_.mu);
  for (const v1::JobState& job : state.jobs()) core_.state.Import(job);
  for (const v1::TensorState& saved : state.tensors()) {
    Entry* entry = core_.state.catalog().Find(saved.info().generation());
    if (entry == nullptr) continue;
    entry->ClearCounters();
    ImportCounters(saved, *entry);
  }
}

absl::Status Replication::ReplayData(uint64_t generation, const v1::Event& event,
                                     bool may_overdraw) {
  Entry entry;
  {
    const MutexLock lock(core_.mu);
    const Entry* found = core_.state.catalog().Find(generation);
    // It has been removed since.
    if (found == nullptr) return absl::OkStatus();
    entry.tensor = found->tensor;
    entry.team = found->team;
    core_.state.CountChange();
  }
  Tensor& tensor = *entry.tensor;
  tensor.set_may_overdraw(may_overdraw);
  const absl::Cleanup at_last = [&] { tensor.set_may_overdraw(false); };
  if (event.has_write()) return ReplayWrite(event.write(), tensor);
  if (event.has_expire()) {
    tensor.FreeExpired(SlotsOfRuns(event.expire().slot_runs()), event.expire().steps());
    return absl::OkStatus();
  }
  const Page& page = event.page();
  absl::Cord data = page.data();
  const Bytes bytes = AsBytes(data.Flatten());
  if (page.kind() == Page::STORED) return tensor.Insert(page.block(), bytes);
  return ImportGradients(entry, page.block(), bytes, /*unless_whole=*/page.kind() == Page::OFFERED,
                         core_.mu);
}

absl::Status Replication::Replay(const v1::Event& event, bool may_overdraw) {
  const ChangeLog::Transaction transaction(core_.log, /*alone=*/true);
  switch (event.event_case()) {
    case v1::Event::kState:
      Import(event.state());
      break;
    case v1::Event::kPage:
      RETURN_IF_ERROR(ReplayData(event.page().generation(), event, may_overdraw));
      break;
    case v1::Event::kWrite:
      RETURN_IF_ERROR(ReplayData(event.write().generation(), event, may_overdraw));
      break;
    case v1::Event::kExpire:
      RETURN_IF_ERROR(ReplayData(event.expire().generation(), event, may_overdraw));
      break;
    default: {
      // The state machine logs these itself.
      const MutexLock lock(core_.mu);
      return core_.state.Replay(event);
    }
  }
  if (core_.log.has_standby()) core_.log.SendToStandby(event);
  return absl::OkStatus();
}

}  // namespace paramd
