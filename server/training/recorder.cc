#include "server/training/recorder.h"

#include "proto/base/cords.h"
#include "server/training/trainer.h"

namespace paramd {
namespace {

absl::Cord Join(absl::Span<const Bytes> pieces) {
  size_t bytes = 0;
  for (const Bytes piece : pieces) bytes += piece.size();
  Buffer joined(bytes);
  std::byte* out = joined.data();
  for (const Bytes piece : pieces) out = std::ranges::copy(piece, out).out;
  return std::move(joined).ToCord();
}

v1::Event WriteEvent(const Write& write, absl::Span<const uint64_t> ids,
                     absl::Span<const Bytes> values) {
  v1::Event event;
  v1::Event::Write& out = *event.mutable_write();
  out.set_generation(write.generation);
  out.set_kind(write.change.kind);
  if (write.change.is_step()) {
    SaveTicket(write.ticket, *out.mutable_ticket());
    out.set_samples(write.ticket.samples);
    out.set_gradient_scale(write.change.step.gradient_scale);
    out.set_clip_value(write.change.step.clip_value);
  }
  out.set_block(write.selection.block);
  out.set_steps(write.selection.steps);
  out.set_horizon(write.tensor.horizon());
  out.mutable_ids()->Assign(ids.begin(), ids.end());
  out.set_values(Join(values));
  return event;
}

}  // namespace

v1::Event PageEvent(uint64_t generation, uint32_t block, Bytes page, v1::Event::Page::Kind kind) {
  v1::Event event;
  event.mutable_page()->set_kind(kind);
  event.mutable_page()->set_generation(generation);
  event.mutable_page()->set_block(block);
  event.mutable_page()->set_data(Join({page}));
  return event;
}

Recorder::Turn::Turn(Recorder& recorder, bool alone) ABSL_NO_THREAD_SAFETY_ANALYSIS
    : recorder_(&recorder),
      alone_(alone) {
  if (!alone_) {
    recorder.order_.lock_shared();
    if (recorder.feeds_.empty()) return;
    recorder.order_.unlock_shared();
    alone_ = true;
  }
  recorder.order_.lock();
  std::erase_if(recorder.feeds_, [&](const std::shared_ptr<Feed>& feed) {
    const bool closed = feed->closed();
    if (closed && feed.get() == recorder.standby_) recorder.standby_ = nullptr;
    return closed;
  });
}

void Recorder::Turn::End() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  Recorder* const recorder = std::exchange(recorder_, nullptr);
  if (recorder == nullptr) return;
  if (!alone_) {
    recorder->order_.unlock_shared();
    return;
  }
  if (recorder->uncommitted_) recorder->Record([](v1::Event& event) { event.set_commit(true); });
  recorder->uncommitted_ = false;
  recorder->order_.unlock();
}

void Recorder::Attach(std::shared_ptr<Feed> feed) {
  if (!feed->slots()) standby_ = feed.get();
  feeds_.push_back(std::move(feed));
}

void Recorder::Record(absl::FunctionRef<void(v1::Event&)> fill) {
  if (standby_ == nullptr) return;
  v1::Event event;
  fill(event);
  event.set_job(job_);
  uncommitted_ = true;
  standby_->Append(std::move(event));
}

void Recorder::RecordRewind(uint64_t generation, uint64_t steps) {
  for (const std::shared_ptr<Feed>& feed : feeds_) {
    if (!feed->slots()) continue;
    v1::Event event;
    event.set_job(job_);
    event.mutable_expire()->set_generation(generation);
    event.mutable_expire()->set_steps(steps);
    const std::vector<uint32_t> runs = RunsOf(*feed->slots());
    event.mutable_expire()->mutable_slot_runs()->Assign(runs.begin(), runs.end());
    feed->Append(std::move(event));
  }
}

void Recorder::Send(Feed& feed, v1::Event event) {
  event.set_job(job_);
  if (&feed == standby_) uncommitted_ = true;
  feed.AwaitRoom();
  feed.Append(std::move(event));
}

void Recorder::SendWrite(Feed& feed, const Write& write, absl::Span<const uint8_t> skipped) {
  const Layout& layout = write.tensor.spec().layout;
  const auto wants = [&](uint32_t slot) { return !feed.slots() || (*feed.slots())[slot]; };
  if (!layout.is_table()) {
    if (wants(BlockSlot(layout.name_hash, write.selection.block)))
      Send(feed, WriteEvent(write, {}, write.segments));
    return;
  }
  std::vector<uint64_t> ids;
  std::vector<Bytes> rows;
  const auto flush = [&] {
    if (!ids.empty()) Send(feed, WriteEvent(write, ids, rows));
    ids.clear();
    rows.clear();
  };
  const size_t row_bytes =
      write.change.deletes() ? 0 : write.tensor.spec().RowBytes(write.selection.with_state);
  absl::Span<const Bytes> later = write.segments;
  Bytes segment;
  for (size_t position = 0; position < write.selection.ids.size(); ++position) {
    for (; segment.size() < row_bytes; later.remove_prefix(1)) segment = later.front();
    const Bytes row = segment.first(row_bytes);
    segment.remove_prefix(row_bytes);
    const uint64_t id = write.selection.ids[position];
    if (skipped[position] != 0 || !wants(RowSlot(id))) continue;
    ids.push_back(id);
    rows.push_back(row);
    if (ids.size() * (sizeof id + row_bytes) >= kBlockBytes) flush();
  }
  flush();
}

uint64_t Recorder::Apply(Write write, std::byte* copy) {
  if (feeds_.empty())
    return write.tensor.Apply(write.change, write.selection, write.segments, copy);
  // What did not fit here must not be applied elsewhere.
  std::vector<uint8_t> skipped(write.selection.ids.size());
  write.selection.skipped = skipped.data();
  const uint64_t count = write.tensor.Apply(write.change, write.selection, write.segments, copy);
  for (const std::shared_ptr<Feed>& feed : feeds_) SendWrite(*feed, write, skipped);
  return count;
}

}  // namespace paramd
